//! Which machines an image is for.

use std::fmt::{self, Display};

use host::Result;

use crate::json::Object;

/// Each part is empty where the image does not say.
#[derive(Clone, Default)]
pub struct Platform {
    os: String,
    pub architecture: String,
    /// Empty for the first of an architecture too.
    pub variant: String,
}

/// Images go by Go's names, and some builders write the kernel's or Debian's.
fn canonical(architecture: &str) -> &str {
    match architecture {
        "x86_64" | "x86-64" => "amd64",
        "aarch64" => "arm64",
        "x86" | "i386" | "i686" => "386",
        "armhf" | "armel" => "arm",
        "loongarch64" => "loong64",
        "ppc64el" => "ppc64le",
        "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
        "powerpc64" => "ppc64",
        other => other,
    }
}

impl Platform {
    pub fn native() -> Self {
        let architecture = canonical(std::env::consts::ARCH).into();
        Self { os: "linux".into(), architecture, variant: String::new() }
    }

    /// From a descriptor's `platform`, or an image's configuration.
    pub fn of(fields: &Object) -> Result<Self> {
        let text = |key| fields.text(key).map(|text| text.to_ascii_lowercase());
        let architecture = canonical(&text("architecture")?).to_owned();
        let variant = match (&*architecture, &*text("variant")?) {
            ("amd64", "v1") | ("arm64", "v8" | "8") => String::new(),
            (_, other) => other.into(),
        };
        Ok(Self { os: text("os")?, architecture, variant })
    }

    pub fn is_stated(&self) -> bool {
        !self.architecture.is_empty()
    }

    pub fn is_linux(&self) -> bool {
        matches!(&*self.os, "" | "linux")
    }

    pub fn may_run_here(&self) -> bool {
        self.is_linux() && (!self.is_stated() || self.architecture == Self::native().architecture)
    }
}

impl Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())
    }
}
