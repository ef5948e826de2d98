//! The name of an image, by the rules that registries and engines share.

use std::fmt::{self, Display};
use std::str::FromStr;

use host::{Error, Result, ensure};

/// `[HOST/]PATH:TAG`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    host: Option<String>,
    path: String,
    tag: String,
}

/// Lower-case words, with a dot, one or two underscores, or dashes between them.
fn is_path_part(part: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let is_joint = |it: &str| matches!(it, "." | "_" | "__") || it.bytes().all(|byte| byte == b'-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_joint)
}

fn is_host(host: &str) -> bool {
    let (name, port) = host.split_once(':').unwrap_or((host, "0"));
    let is_label = |it: &str| {
        it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && !it.is_empty()
            && it.trim_matches('-') == it
    };
    name.split('.').all(is_label)
        && !port.is_empty()
        && port.bytes().all(|byte| byte.is_ascii_digit())
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rest, tag) =
            text.rsplit_once(':').filter(|it| !it.1.contains('/')).unwrap_or((text, "latest"));
        let split = rest
            .split_once('/')
            .filter(|(host, _)| host.contains(['.', ':']) || *host == "localhost");
        let (host, path) = split.map_or((None, rest), |(host, path)| (Some(host), path));
        let is_word = |it: char| it.is_ascii_alphanumeric() || it == '_';
        let is_tag = tag.starts_with(is_word)
            && tag.len() <= 128
            && tag.chars().all(|it| is_word(it) || ".-".contains(it));
        let is_id = path.len() == 64 && path.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_tag && !is_id && rest.len() <= 237 && host.is_none_or(is_host) && path.split('/').all(is_path_part),
            Usage, "no engine takes that name";
            "use lower-case letters, digits and . _ - /, and perhaps a tag, as in team/lab:2");
        Ok(Self { host: host.map(Into::into), path: path.into(), tag: tag.into() })
    }
}

impl Name {
    /// With the host and the path that Docker means where there are none.
    pub(crate) fn in_full(&self) -> String {
        let host = self.host.as_deref().unwrap_or("docker.io");
        let library = if host == "docker.io" && !self.path.contains('/') { "library/" } else { "" };
        format!("{host}/{library}{}:{}", self.path, self.tag)
    }
}

impl Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.iter().try_for_each(|host| write!(out, "{host}/"))?;
        write!(out, "{}:{}", self.path, self.tag)
    }
}

#[test]
fn names_are_those_that_engines_take() {
    for (typed, full) in [
        ("lab", "docker.io/library/lab:latest"),
        ("a__b/c--d.e:V1_.-", "docker.io/a__b/c--d.e:V1_.-"),
        ("localhost/lab:2", "localhost/lab:2"),
        ("Example.org:5000/lab", "Example.org:5000/lab:latest"),
    ] {
        assert_eq!(typed.parse::<Name>().unwrap().in_full(), full);
    }
    for typed in [
        "",
        "Lab",
        "lab:",
        ":2",
        "a//b",
        "a/",
        "a..b",
        "a_-b",
        "-a",
        "a b",
        "a:-1",
        "a@sha256:0",
        "x.:1/a",
    ] {
        assert!(typed.parse::<Name>().is_err(), "{typed}");
    }
}
