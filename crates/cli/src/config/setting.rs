//! One key of a configuration file.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Defaults,
    Overrides,
}

impl Section {
    pub fn name(self) -> &'static str {
        match self {
            Self::Defaults => "defaults",
            Self::Overrides => "overrides",
        }
    }
}

#[derive(Debug)]
pub struct Setting {
    pub section: Section,
    pub key: String,
    /// The value as the file spells it.
    pub value: String,
    /// `FILE:LINE`
    pub origin: String,
    /// The same for `-o`. `None` takes back a flag that has no opposite.
    pub option: Option<String>,
}
