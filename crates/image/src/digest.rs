//! Computing and comparing digests.

use std::io::{self, Read};

use host::{Context, Result, bail, ensure};
use oci_spec::image::{Digest, DigestAlgorithm};
use sha2::{Digest as _, Sha256, Sha512};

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
            None | Some(DigestAlgorithm::Sha256) => Hasher::Sha256(Sha256::new()),
            Some(DigestAlgorithm::Sha512) => Hasher::Sha512(Box::default()),
            Some(other) => {
                bail!(Unsupported, "only sha256 and sha512 digests can be verified, not {other}")
            }
        };
        Ok(Self { input, hasher })
    }

    /// Fails if the digest is not the `expected` one.
    pub fn finish(self, expected: Option<&Digest>) -> Result<Digest> {
        let found = Digest::try_from(match self.hasher {
            Hasher::Sha256(hasher) => format!("sha256:{}", hex(&hasher.finalize())),
            Hasher::Sha512(hasher) => format!("sha512:{}", hex(&hasher.finalize())),
        })
        .context("cannot form a digest")?;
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
        self.0.update(AsRef::<str>::as_ref(layer));
    }

    /// A file name that stands for them.
    pub fn name(&self) -> String {
        hex(&self.0.clone().finalize())
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
