//! Applying an option string, by the table.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use host::{Result, failure};
use writeback::BudgetError;

use super::Options;
use super::syntax::{self, Item, Value};
use super::table::{Action, OptionSpec};
use super::values::{self, Parsed};

/// This variable, if it is set, asks fuse-overlayfs for `.wh.` files.
const WHITEOUT_FILES_VARIABLE: &str = "FUSE_OVERLAYFS_DISABLE_OVL_WHITEOUT";

/// The options that say what the layers' entries mean.
const OF_LAYERS: [&str; 13] = [
    "redirect_dir",
    "index",
    "metacopy",
    "userxattr",
    "uidmapping",
    "gidmapping",
    "squash_to_root",
    "squash_to_uid",
    "squash_to_gid",
    "unmapped_to_root",
    "xattr_permissions",
    "noacl",
    "noxattrs",
];

impl Options {
    /// What another mount of the same layers needs besides its lowers. Relative paths start `here`.
    #[doc(hidden)]
    pub fn of_layers(&self, here: &Path) -> Vec<OsString> {
        let items = self.given.iter().flat_map(|list| syntax::split(list.as_bytes())).flatten();
        let needed = items.filter(|item| OF_LAYERS.iter().any(|name| name.as_bytes() == item.name));
        let write = |item: syntax::Item| match item.value {
            Some(value) => [item.name, b"=", value.0].concat(),
            None => item.name.to_vec(),
        };
        // A relative path may lead through `..`, and so through a directory that will not last.
        let resolve = |layer: &Path| {
            let whole = here.join(layer);
            layer.is_relative().then(|| whole.canonicalize().ok()).flatten().unwrap_or(whole)
        };
        // Quotes keep white space in a name from being taken for the layout of a file.
        let data_only = (self.data_lowers.iter())
            .map(|layer| [&b"datadir+=\""[..], &Self::escape(&resolve(layer)), b"\""].concat());
        needed.map(write).chain(data_only).map(OsString::from_vec).collect()
    }

    /// A path as the value of an option, or as one part of `lowerdir=`.
    #[doc(hidden)]
    pub fn escape(path: &Path) -> Vec<u8> {
        syntax::escape(path.as_os_str().as_bytes())
    }

    /// Applies comma-separated mount options, as given to `-o`. A later option overrides an
    /// earlier one.
    ///
    /// Returns a warning for each unknown option. After an error nothing has changed.
    pub fn parse(&mut self, text: impl AsRef<OsStr>) -> Result<Vec<String>> {
        let mut changed = self.clone();
        let mut warnings = Vec::new();
        for item in syntax::split(text.as_ref().as_bytes())? {
            match find(item.name) {
                Some((name, spec)) => {
                    apply(&mut changed, name, spec, item.value).map_err(|reason| {
                        failure!(InvalidInput, "option {}: {reason}", quote(&item))
                    })?
                }
                None => warnings.push(unknown(&item)),
            }
        }
        changed.given.push(text.as_ref().into());
        *self = changed;
        Ok(warnings)
    }

    /// Each name of each option.
    pub fn known() -> impl Iterator<Item = (&'static str, &'static OptionSpec)> {
        let specs = Self::REFERENCE.iter().flat_map(|group| group.options);
        specs.flat_map(|spec| spec.names().map(move |name| (name, spec)))
    }

    /// Applies the environment variable that fuse-overlayfs reads,
    /// `FUSE_OVERLAYFS_DISABLE_OVL_WHITEOUT`.
    pub fn read_environment(&mut self) {
        self.whiteout_files |= std::env::var_os(WHITEOUT_FILES_VARIABLE).is_some();
    }
}

fn find(wanted: &[u8]) -> Option<(&'static str, &'static OptionSpec)> {
    Options::known().find(|(name, _)| match name.strip_suffix('*') {
        Some(prefix) => wanted.starts_with(prefix.as_bytes()),
        None => wanted == name.as_bytes(),
    })
}

fn apply(
    options: &mut Options,
    name: &'static str,
    spec: &OptionSpec,
    value: Option<Value>,
) -> Parsed<()> {
    match (&spec.action, value) {
        (Action::Ignore, _) | (Action::Hint(_), None) => {}
        (Action::Hint(choices), Some(value)) => {
            values::choice(value, &choices.iter().map(|&name| (name, ())).collect::<Vec<_>>())?;
        }
        (Action::Refuse(reason), _) => return Err((*reason).into()),
        (Action::Flag(set), None) => set(options, name),
        (Action::Kernel(flag), None) => {
            options.mount.switch(*flag, spec.names().next() == Some(name))
        }
        (Action::Flag(_) | Action::Kernel(_), Some(_)) => {
            return Err(format!("it takes no value; write {name}"));
        }
        (Action::Switch(set), None) => set(options, true),
        (Action::Switch(set), Some(value)) => set(options, values::switch(value)?),
        (Action::Value(set), Some(value)) => set(options, value)?,
        (Action::Budget, Some(value)) => {
            options.budget.set(name, &value.text()).map_err(|error| match error {
                BudgetError::BadValue { expected, .. } => format!("expected {expected}"),
                other => other.to_string(),
            })?;
        }
        (Action::Context, Some(value)) => {
            options.mount.contexts.retain(|&(other, _)| other != name);
            options.mount.contexts.push((name, values::label(value)?));
        }
        (Action::Value(_) | Action::Budget | Action::Context, None) => {
            return Err(format!("it needs a value; write {name}={}", spec.value()));
        }
    }
    Ok(())
}

fn unknown(item: &Item) -> String {
    let typed = String::from_utf8_lossy(item.name).to_lowercase();
    let nearest = Options::known()
        .filter(|(_, spec)| !matches!(spec.action, Action::Refuse(_)))
        .map(|(name, _)| (strsim::jaro_winkler(&typed, name), name))
        .filter(|&(likeness, _)| likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let hint = match nearest {
        _ if typed.contains('/') => "; write \\, for a comma in a path".into(),
        Some((_, name)) => format!("; did you mean {name}?"),
        None => String::new(),
    };
    format!("ignoring unknown option {}{hint}", quote(item))
}

/// The option as typed, on one short line: a list of layers can be many kilobytes long.
fn quote(item: &Item) -> String {
    const LONGEST: usize = 80;
    let mut text = item.name.to_vec();
    if let Some(value) = item.value {
        text.push(b'=');
        text.extend(value.0);
    }
    let shown = String::from_utf8_lossy(&text[..text.len().min(LONGEST)]);
    let ellipsis = if text.len() > LONGEST { "..." } else { "" };
    format!("'{}{ellipsis}'", shown.replace(char::is_control, "?"))
}
