//! ACLs in the text form that `tar --acls` and bsdtar write. Without its ACL, a file's group would
//! get the rights of the mask.

use host::accounts::Table;
use layer::format::acl::{self, GROUP, MASK, NAMED_GROUP, NAMED_USER, OTHER, OWNER};

/// Finds the ids of the names in an ACL, as extracting the archive here would.
#[derive(Default)]
pub struct Accounts(std::cell::OnceCell<[Table; 2]>);

impl Accounts {
    fn id(&self, tag: u16, name: &str) -> Option<u32> {
        let tables = || self.0.get_or_init(|| ["/etc/passwd", "/etc/group"].map(Table::read));
        name.parse().ok().or_else(|| Some(tables()[usize::from(tag == NAMED_GROUP)].find(name)?.id))
    }

    /// The value of the xattr. `None` if the text is malformed. An entry for a name that this
    /// machine lacks is left out.
    pub fn acl(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut entries = Vec::new();
        let lines = str::from_utf8(text).ok()?.split([',', '\n']);
        for line in
            lines.filter_map(|it| it.split('#').next()).map(str::trim).filter(|it| !it.is_empty())
        {
            // bsdtar adds the id after the rights.
            let (kind, name, rights, id) = match line.split(':').collect::<Vec<_>>()[..] {
                [kind, rights] => (kind, "", rights, ""),
                [kind, name, rights] => (kind, name, rights, name),
                [kind, name, rights, id] => (kind, name, rights, id),
                _ => return None,
            };
            let tag = match (kind, name) {
                ("user", "") => OWNER,
                ("user", _) => NAMED_USER,
                ("group", "") => GROUP,
                ("group", _) => NAMED_GROUP,
                ("mask", "") => MASK,
                ("other", "") => OTHER,
                _ => return None,
            };
            let bit = |letter, value: u16| if rights.contains(letter) { value } else { 0 };
            let id = if name.is_empty() { Some(u32::MAX) } else { self.id(tag, id) };
            entries.extend(id.map(|id| (tag, bit('r', 4) | bit('w', 2) | bit('x', 1), id)));
        }
        let is_whole =
            [OWNER, GROUP, OTHER].iter().all(|&tag| entries.iter().any(|it| it.0 == tag));
        is_whole.then(|| acl::encode(entries))
    }
}
