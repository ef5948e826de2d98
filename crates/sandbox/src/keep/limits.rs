//! The file `limits` of a keep directory: what its runs were denied, and later ones are too.

use host::{Result, bail};

const USER: &str = "user";
const NO_NET: &str = "no-net";

/// Each is named after its flag of `run`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub user: bool,
    pub no_net: bool,
}

impl Limits {
    /// A word that is not known may be a limit of a later release, so it is refused.
    pub(super) fn parse(text: &[u8]) -> Result<Self> {
        let mut limits = Self::default();
        for word in String::from_utf8_lossy(text).split_whitespace() {
            match word {
                USER => limits.user = true,
                NO_NET => limits.no_net = true,
                _ => bail!(InvalidInput, "it has {word:?}";
                    "it takes `{USER}` and `{NO_NET}`, one to a line, in UTF-8"),
            }
        }
        Ok(limits)
    }

    pub fn to_text(self) -> String {
        let words = [(USER, self.user), (NO_NET, self.no_net)];
        words.iter().filter(|(_, is_set)| *is_set).map(|(word, _)| format!("{word}\n")).collect()
    }
}
