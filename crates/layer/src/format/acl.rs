//! The xattr values that hold ids: POSIX ACLs and file capabilities.

const HEADER: usize = 4;
const VERSION: u32 = 2;
pub const OWNER: u16 = 0x01;
pub const NAMED_USER: u16 = 0x02;
pub const GROUP: u16 = 0x04;
pub const NAMED_GROUP: u16 = 0x08;
pub const MASK: u16 = 0x10;
pub const OTHER: u16 = 0x20;

fn entries(acl: &[u8]) -> impl Iterator<Item = (u16, u16, u32)> {
    acl.get(HEADER..).unwrap_or_default().as_chunks().0.iter().map(
        |&[t0, t1, p0, p1, a, b, c, d]| {
            let id = u32::from_le_bytes([a, b, c, d]);
            (u16::from_le_bytes([t0, t1]), u16::from_le_bytes([p0, p1]), id)
        },
    )
}

fn permission(acl: &[u8], wanted: u16) -> Option<u32> {
    entries(acl).find(|(tag, ..)| *tag == wanted).map(|(_, perm, _)| u32::from(perm & 7))
}

/// Whether `acl` says more than a mode can.
pub fn is_extended(acl: &[u8]) -> bool {
    permission(acl, MASK).is_some()
}

/// The nine mode bits that `acl` amounts to.
pub fn mode_bits(acl: &[u8]) -> u32 {
    let bits = |tag| permission(acl, tag).unwrap_or(0);
    bits(OWNER) << 6 | permission(acl, MASK).unwrap_or(bits(GROUP)) << 3 | bits(OTHER)
}

/// The rights of each user and group besides the owner and the others, as the mask leaves them.
pub fn masked_rights(acl: &[u8]) -> impl Iterator<Item = u32> {
    let mask = permission(acl, MASK).unwrap_or(7);
    let masked = entries(acl).filter(|(tag, ..)| [NAMED_USER, GROUP, NAMED_GROUP].contains(tag));
    masked.map(move |(_, perm, _)| u32::from(perm) & mask)
}

/// The mode for a file that loses `acl`: the group gets its own bits instead of the mask.
pub fn mode_without(acl: &[u8], perm: u32) -> u32 {
    perm & (!0o070 | permission(acl, GROUP).unwrap_or(0) << 3)
}

/// Gives the owner's entry the owner's bits of the mode `perm`.
pub fn set_owner_bits(acl: &mut [u8], perm: u32) {
    let entries = acl.get_mut(HEADER..).unwrap_or_default().as_chunks_mut::<8>().0;
    for entry in entries.iter_mut().filter(|entry| entry.starts_with(&OWNER.to_le_bytes())) {
        entry[2] = (perm >> 6 & 7) as u8;
    }
}

/// Drops the entries whose id this user namespace cannot name, which the kernel would refuse.
pub fn map_acl(acl: &[u8], uid: impl Fn(u32) -> u32, gid: impl Fn(u32) -> u32) -> Vec<u8> {
    let mut mapped = acl.get(..HEADER).unwrap_or(acl).to_vec();
    for (tag, perm, id) in entries(acl) {
        let id = match tag {
            NAMED_USER | NAMED_GROUP if id == u32::MAX => continue,
            NAMED_USER => uid(id),
            NAMED_GROUP => gid(id),
            _ => id,
        };
        mapped.extend([tag.to_le_bytes(), perm.to_le_bytes()].as_flattened());
        mapped.extend(id.to_le_bytes());
    }
    mapped
}

/// Without the entries whose id this user namespace cannot name.
pub fn nameable(acl: &[u8]) -> Vec<u8> {
    map_acl(acl, |id| id, |id| id)
}

fn raw_entries(acl: &[u8]) -> &[[u8; 8]] {
    acl.get(HEADER..).unwrap_or_default().as_chunks().0
}

/// The nameable entries that `chmod` leaves alone. Empty if none of them names anybody.
pub fn beyond_mode(acl: &[u8]) -> Vec<u8> {
    let acl = nameable(acl);
    let tagged = || entries(&acl).map(|(tag, ..)| tag).zip(raw_entries(&acl));
    if !tagged().any(|(tag, _)| [NAMED_USER, NAMED_GROUP].contains(&tag)) {
        return Vec::new();
    }
    tagged().filter(|(tag, _)| ![OWNER, MASK, OTHER].contains(tag)).flat_map(|it| *it.1).collect()
}

/// The entries of `outside` that are not nameable in `inside`, which is the same ACL as a user
/// namespace shows it.
pub fn unnameable(inside: &[u8], outside: &[u8]) -> Vec<[u8; 8]> {
    let is_unnameable = |(tag, _, id)| [NAMED_USER, NAMED_GROUP].contains(&tag) && id == u32::MAX;
    let pairs = entries(inside).map(is_unnameable).zip(raw_entries(outside));
    pairs.filter_map(|(is_wanted, entry)| is_wanted.then_some(*entry)).collect()
}

/// Adds named entries to `acl`. An empty one stands for the mode `perm`.
pub fn with_entries(acl: &[u8], perm: u32, named: &[[u8; 8]]) -> Vec<u8> {
    let mut all: Vec<_> =
        entries(acl).chain(entries(&[&[0; HEADER], named.as_flattened()].concat())).collect();
    for (tag, shift) in [(OWNER, 6), (GROUP, 3), (MASK, 3), (OTHER, 0)] {
        if permission(acl, tag).is_none() {
            all.push((tag, (perm >> shift & 7) as u16, u32::MAX));
        }
    }
    encode(all)
}

/// From each entry's tag, rights and id. Of two for one user or group, the first counts.
pub fn encode(mut all: Vec<(u16, u16, u32)>) -> Vec<u8> {
    all.sort_by_key(|&(tag, _, id)| (tag, id));
    all.dedup_by_key(|&mut (tag, _, id)| (tag, id));
    let encode = |(tag, perm, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &perm.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    VERSION.to_le_bytes().into_iter().chain(all.into_iter().flat_map(encode)).collect()
}

/// Revision 3 of a file capability ends in the uid of its namespace's root.
pub fn map_capability(value: &[u8], uid: impl Fn(u32) -> u32) -> Vec<u8> {
    match value.split_last_chunk() {
        Some((head @ [_, _, _, 3, ..], root)) if head.len() == 20 => {
            [head, &uid(u32::from_le_bytes(*root)).to_le_bytes()].concat()
        }
        _ => value.to_vec(),
    }
}
