//! Computing and comparing digests.

use std::fmt::{self, Display};
use std::io::{self, Read};
use std::str::FromStr;

use host::{Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256, Sha512};

/// In place of an algorithm: the id of a squashfs, which is not read in full.
const SQUASHFS: &str = "squashfs";

/// `ALGORITHM:HEX`. Either part is safe in a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of_squashfs(id: u64) -> Self {
        Self(format!("{SQUASHFS}:{id:016x}"))
    }

    pub fn is_of_squashfs(&self) -> bool {
        self.algorithm() == SQUASHFS
    }

    pub fn algorithm(&self) -> &str {
        self.0.split_once(':').unwrap_or_default().0
    }

    pub fn hex(&self) -> &str {
        self.0.split_once(':').unwrap_or_default().1
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (algorithm, hex) = text.split_once(':').unwrap_or_default();
        let lengths = match algorithm {
            "sha256" => 64..=64,
            "sha512" => 128..=128,
            _ => 1..=128,
        };
        let is_sound = algorithm.starts_with(char::is_alphabetic)
            && algorithm
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"+._-".contains(&byte))
            && lengths.contains(&hex.len())
            && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        ensure!(is_sound, InvalidInput, "{:?} is a malformed digest", format!("{text:.150}");
            "save or fetch the image again");
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

enum Hasher {
    Sha256(Sha256),
    Sha512(Box<Sha512>),
}

/// Works out the digest of all that is read through it.
pub struct Digesting<R> {
    input: R,
    hasher: Hasher,
}

impl<R> Digesting<R> {
    /// Uses the algorithm of `model`, or else SHA-256.
    pub fn like(model: Option<&Digest>, input: R) -> Result<Self> {
        let hasher = match model.map(Digest::algorithm) {
            None | Some("sha256") => Hasher::Sha256(Sha256::new()),
            Some("sha512") => Hasher::Sha512(Box::default()),
            Some(other) => {
                bail!(Unsupported, "only sha256 and sha512 digests can be verified, not {other}")
            }
        };
        Ok(Self { input, hasher })
    }

    /// Fails if the digest is not the `expected` one.
    pub fn finish(self, expected: Option<&Digest>) -> Result<Digest> {
        let found = Digest(match self.hasher {
            Hasher::Sha256(hasher) => format!("sha256:{}", hex(&hasher.finalize())),
            Hasher::Sha512(hasher) => format!("sha512:{}", hex(&hasher.finalize())),
        });
        if let Some(expected) = expected {
            ensure!(found == *expected, InvalidInput,
                "it is damaged: its content has the digest {found}, not {expected}";
                "save or fetch the image again");
        }
        Ok(found)
    }
}

impl<R: Read> Read for Digesting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        match &mut self.hasher {
            Hasher::Sha256(hasher) => hasher.update(&buffer[..length]),
            Hasher::Sha512(hasher) => hasher.update(&buffer[..length]),
        }
        Ok(length)
    }
}

/// A file name that stands for `key`.
pub fn name_for(key: &[u8]) -> String {
    hex(&Sha256::digest(key))
}

/// The layers up to some point of an image, bottom first.
#[derive(Clone, Default)]
pub struct Chain(Sha256);

impl Chain {
    pub fn add(&mut self, layer: &Digest) {
        self.0.update(&layer.0);
    }

    /// A file name that stands for them.
    pub fn name(&self) -> String {
        hex(&self.0.clone().finalize())
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
