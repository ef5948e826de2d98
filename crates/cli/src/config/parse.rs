//! Turning a file's keys and values into mount options.

use std::path::Path;

use fuse_overlay::{OptionSpec, Options};
use host::{Context, Error, Result, bail, ensure, failure};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::setting::{Section, Setting};

const SECTIONS: [Section; 2] = [Section::Defaults, Section::Overrides];
const LAYERS: [&str; 5] = ["lowerdir", "lowerdir+", "datadir+", "upperdir", "workdir"];

/// The settings of a file, in its order.
pub fn settings(path: &Path, text: &str, warnings: &mut Vec<Error>) -> Result<Vec<Setting>> {
    let at = |offset: usize| {
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}:{line}", path.display())
    };
    let document = DeTable::parse(text).map_err(|error| {
        let origin = error.span().map_or(path.display().to_string(), |span| at(span.start));
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let mut line = text.lines().nth(before.matches('\n').count()).unwrap_or_default().chars();
        if let Some(space) = line.find(|it| it.is_whitespace() && !it.is_ascii()) {
            return failure!(InvalidInput, "{origin}: U+{:04X} is no plain space", space as u32;
                "type one in its place");
        }
        failure!(InvalidInput, "{origin}: {}", error.message();
            "write lines such as flush_rate = \"32M\"")
    })?;
    let mut settings = Vec::new();
    for (name, content) in in_order(document.get_ref()) {
        let (origin, name) = (at(name.span().start), name.get_ref());
        let Some(section) = SECTIONS.into_iter().find(|section| section.name() == name) else {
            let hint = match content.get_ref() {
                DeValue::Table(_) => suggestion(name, SECTIONS.map(Section::name).into_iter()),
                _ => None,
            };
            let hint = hint.unwrap_or("options go under [defaults] or [overrides]".into());
            warnings.push(failure!(Usage, "{origin}: ignoring '{name}'"; "{hint}"));
            continue;
        };
        let DeValue::Table(table) = content.get_ref() else {
            bail!(InvalidInput, "{origin}: {name} must be a table";
                "write [{name}] on a line of its own");
        };
        for (key, value) in in_order(table) {
            let (origin, key) = (at(key.span().start), key.get_ref().to_string());
            let Some((_, spec)) = Options::known().find(|&(name, _)| name == key) else {
                let hint = suggestion(&key, Options::known().map(|(name, _)| name));
                let hint = hint.unwrap_or("`tricklefs mount --help` lists the options".into());
                warnings.push(failure!(Usage, "{origin}: ignoring unknown key '{key}'"; "{hint}"));
                continue;
            };
            let option = option(&key, spec, value.get_ref()).context(origin.clone())?;
            if option.is_none() && section == Section::Overrides {
                warnings.push(failure!(
                    Usage,
                    "{origin}: {key} has no opposite, so a command line can still switch it on"
                ));
            }
            let value = text.get(value.span()).unwrap_or_default().to_owned();
            settings.push(Setting { section, key, value, origin, option });
        }
    }
    Ok(settings)
}

type Entry<'t, 'i> = (&'t Spanned<DeString<'i>>, &'t Spanned<DeValue<'i>>);

fn in_order<'t, 'i>(table: &'t DeTable<'i>) -> Vec<Entry<'t, 'i>> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}

fn suggestion(typed: &str, names: impl Iterator<Item = &'static str>) -> Option<String> {
    let typed = typed.to_lowercase();
    let likenesses = names.map(|name| (strsim::jaro_winkler(&typed, name), name));
    let (likeness, name) = likenesses.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness > 0.7).then(|| format!("did you mean {name}?"))
}

/// The option for `-o`, which is known to be valid.
fn option(key: &str, spec: &OptionSpec, value: &DeValue) -> Result<Option<String>> {
    ensure!(!LAYERS.contains(&key), InvalidInput, "{key} would apply to every mount";
        "give it with -o instead");
    let option = match value {
        DeValue::Boolean(true) if spec.value() == "0|1" => format!("{key}=1"),
        DeValue::Boolean(true) if spec.value().starts_with("on|") => format!("{key}=on"),
        DeValue::Boolean(true) => key.to_owned(),
        DeValue::Boolean(false) if spec.value() == "0|1" => format!("{key}=0"),
        DeValue::Boolean(false) if spec.value().is_empty() => return Ok(opposite(key, spec)),
        DeValue::Boolean(false) => format!("{key}=off"),
        DeValue::Array(items) if items.is_empty() && spec.value().contains("...") => {
            return Ok(None);
        }
        _ => format!("{key}={}", plain(value).with_context(|| format!("{key} cannot be that"))?),
    };
    if let Err(error) = Options::new().parse(&option) {
        ensure!(!spec.value().is_empty(), InvalidInput, "{key} is a flag";
            "write {key} = true or {key} = false");
        return Err(error);
    }
    Ok(Some(option))
}

fn opposite(flag: &str, spec: &OptionSpec) -> Option<String> {
    let negated = flag.strip_prefix("no").map_or(format!("no{flag}"), Into::into);
    match &Vec::from_iter(spec.names())[..] {
        ["volatile"] => Some("fsync=1".into()),
        &[one, other] => Some(if flag == one { other } else { one }.into()),
        names if names.contains(&&*negated) => Some(negated),
        _ => Some(format!("{flag}=off")).filter(|option| Options::new().parse(option).is_ok()),
    }
}

/// A value as `-o` spells it, so that it cannot start another option.
fn plain(value: &DeValue) -> Result<String> {
    Ok(match value {
        DeValue::String(text) => text.replace('\\', r"\\").replace(',', r"\,").replace('"', "\\\""),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .context("the number is too large")?
            .to_string(),
        DeValue::Float(number) => {
            number.as_str().parse::<f64>().context("it is no number")?.to_string()
        }
        DeValue::Array(items) => {
            items.iter().map(|item| plain(item.get_ref())).collect::<Result<Vec<_>>>()?.join(":")
        }
        _ => bail!(InvalidInput, "give a string, a number, true or false"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options_of(lines: &str) -> Result<Vec<Option<String>>> {
        let text = format!("[defaults]\n{lines}");
        let settings = settings("file".as_ref(), &text, &mut Vec::new())?;
        Ok(settings.into_iter().map(|setting| setting.option).collect())
    }

    #[test]
    fn each_kind_of_value_becomes_its_option() {
        for (line, option) in [
            ("fsync = true", "fsync=1"),
            ("fsync = false", "fsync=0"),
            ("volatile = true", "volatile"),
            ("volatile = false", "fsync=1"),
            ("index = true", "index=on"),
            ("redirect_dir = false", "redirect_dir=off"),
            ("ro = false", "rw"),
            ("suid = false", "nosuid"),
            ("noatime = false", "atime"),
            ("debug = false", "debug=off"),
            ("max_dirty = false", "max_dirty=off"),
            ("max_dirty = 1_048_576", "max_dirty=1048576"),
            ("max_read = 0x10000", "max_read=65536"),
            ("flush_age = 0.5", "flush_age=0.5"),
            ("flush_age = 1e1", "flush_age=10"),
            ("flush_age = +1_0.5", "flush_age=10.5"),
            ("flush_age = 25E-2", "flush_age=0.25"),
            ("max_inodes = 1e6", "max_inodes=1000000"),
            ("max_inodes = +500", "max_inodes=500"),
            ("uidmapping = [[0, 1000, 1], [1, 2000, 9]]", "uidmapping=0:1000:1:1:2000:9"),
            ("disable = ['reflink', 'cachestat']", "disable=reflink:cachestat"),
            (r#"log_file = '/a,volatile\"'"#, r#"log_file=/a\,volatile\\\""#),
        ] {
            assert_eq!(options_of(line).unwrap(), [Some(option.into())]);
        }
        for line in ["userxattr = false", "disable = []", "uidmapping = []"] {
            assert_eq!(options_of(line).unwrap(), [None]);
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (line, reason) in [
            ("flush_rate = 32M", "flush_rate = \"32M\""),
            ("flush_rate = 'fast'", "expected a size"),
            ("flush_age = inf", "flush_age"),
            ("flush_age = nan", "flush_age"),
            ("flush_age = []", "flush_age"),
            ("flush_iops = true", "needs a value"),
            ("flush_age = 2020-01-01", "give a string"),
            ("volatile = 'yes'", "volatile = true"),
            ("upperdir = '/upper'", "every mount"),
            ("fsync\u{a0}= true", "U+00A0 is no plain space"),
            ("index = false", "duplicate key"),
        ] {
            let error = options_of(&format!("index = true\n\n{line}")).unwrap_err();
            let text = error.to_string();
            assert!(text.starts_with("file:4: ") && text.contains(reason), "{line}: {text}");
        }
    }
}
