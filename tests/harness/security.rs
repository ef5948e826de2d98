//! The binary xattrs that hold ACLs and file capabilities.

pub const ACCESS_ACL: &str = "system.posix_acl_access";
pub const DEFAULT_ACL: &str = "system.posix_acl_default";
pub const CAPABILITY: &str = "security.capability";

/// Encodes the short text form, such as `u::6,u:1000:4,g::4,m::4,o::0`.
pub fn acl(text: &str) -> Vec<u8> {
    let mut bytes = 2u32.to_le_bytes().to_vec();
    for entry in text.split(',') {
        let [kind, id, permissions] = entry.split(':').collect::<Vec<_>>()[..] else {
            panic!("bad entry {entry}")
        };
        let tag: u16 = match (kind, id) {
            ("u", "") => 0x01,
            ("u", _) => 0x02,
            ("g", "") => 0x04,
            ("g", _) => 0x08,
            ("m", _) => 0x10,
            _ => 0x20,
        };
        bytes.extend(tag.to_le_bytes());
        bytes.extend(permissions.parse::<u16>().unwrap().to_le_bytes());
        bytes.extend(id.parse().unwrap_or(u32::MAX).to_le_bytes());
    }
    bytes
}

/// CAP_NET_BIND_SERVICE, effective. With `root_id`, it holds only in namespaces with that root.
pub fn capability(root_id: Option<u32>) -> Vec<u8> {
    let revision: u32 = if root_id.is_some() { 3 } else { 2 };
    [revision << 24 | 1, 1 << 10, 0, 0, 0]
        .into_iter()
        .chain(root_id)
        .flat_map(u32::to_le_bytes)
        .collect()
}
