//! The paths in git's index, from gitformat-index(5). gix-index would bring 38 crates for these few lines.

const MOST_NAME_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Index {
    pub paths: Vec<Vec<u8>>,
    /// For a split index, the name of the file that has the other paths.
    pub shared: Option<String>,
}

fn number<const N: usize>(rest: &mut &[u8]) -> Option<usize> {
    Some(rest.split_off(..N)?.iter().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// Seven bits to a byte, and no number has two forms.
fn varying_number(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = number::<1>(rest)?;
        value = value.checked_add(byte & 0x7f)?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

impl Index {
    /// The file does not say which hash it has, and fits only one.
    pub fn parse(file: &[u8]) -> Option<Self> {
        Self::with_hashes_of(20, file).or_else(|| Self::with_hashes_of(32, file))
    }

    fn with_hashes_of(hash: usize, file: &[u8]) -> Option<Self> {
        let rest = &mut file.get(..file.len().checked_sub(hash)?)?.strip_prefix(b"DIRC")?;
        let version = number::<4>(rest).filter(|version| (2..=4).contains(version))?;
        let (mut index, mut path, mut total) = (Self::default(), Vec::new(), 0);
        for _ in 0..number::<4>(rest)? {
            let before = rest.len();
            rest.split_off(..40 + hash)?;
            let flags = number::<2>(rest)?;
            rest.split_off(..if flags & 0x4000 == 0 { 0 } else { 2 })?;
            let kept =
                if version == 4 { path.len().checked_sub(varying_number(rest)?)? } else { 0 };
            path.truncate(kept);
            path.extend(rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?);
            rest.split_off(..if version == 4 { 1 } else { 8 - (before - rest.len()) % 8 })?;
            total += path.len();
            if flags & 0xfff != path.len().min(0xfff) || total > MOST_NAME_BYTES {
                return None;
            }
            index.paths.push(path.clone());
        }
        while let Some(kind) = rest.split_off(..4) {
            let length = number::<4>(rest)?;
            let id = rest.split_off(..length)?.get(..hash).filter(|_| kind == b"link");
            if let Some(id) = id.filter(|id| id.iter().any(|&byte| byte != 0)) {
                let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
                index.shared = Some(format!("sharedindex.{hex}"));
            }
        }
        rest.is_empty().then_some(index)
    }
}
