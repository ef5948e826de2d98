//! The Singularity Image Format: a header, and a table of descriptors that say where each object is.

use std::ops::Range;
use std::sync::Arc;

use host::fs::Handle;
use host::{Context, Result, bail, ensure};

use crate::cursor::{field, until_nul};
use crate::fault::cut_short;
use crate::slice::Slice;

const HEADER: usize = 128;
const DESCRIPTOR: usize = 585;
/// Apptainer writes 48.
const MOST_DESCRIPTORS: u64 = 4096;

const PARTITION: u64 = 0x4004;
const JSON: u64 = 0x4006;
const OCI_INDEX: u64 = 0x400a;

const PRIMARY_SYSTEM: u64 = 2;
const OVERLAY: u64 = 4;

struct Descriptor([u8; DESCRIPTOR]);

impl Descriptor {
    fn is(&self, kind: u64) -> bool {
        self.0[4] != 0 && field::<4>(&self.0, 0) == kind
    }

    fn is_partition(&self, role: u64) -> bool {
        self.is(PARTITION) && field::<4>(&self.0, 205) == role
    }

    fn name(&self) -> &[u8] {
        until_nul(&self.0[73..201])
    }

    fn range(&self) -> Range<u64> {
        let start = field::<8>(&self.0, 17);
        start..start.saturating_add(field::<8>(&self.0, 25))
    }
}

pub struct Sif {
    whole: Slice,
    descriptors: Vec<Descriptor>,
}

impl Sif {
    pub fn read(file: &Arc<Handle>) -> Result<Self> {
        let read = |bytes: &mut [u8], offset: u64| {
            let is_whole = offset < 1 << 62 && file.read_at(bytes, offset)? == bytes.len();
            if is_whole { Ok(()) } else { Err(cut_short()) }
        };
        let mut header = [0; HEADER];
        read(&mut header, 0)?;
        let (count, table) = (field::<8>(&header, 88), field::<8>(&header, 96));
        ensure!(count <= MOST_DESCRIPTORS, InvalidInput,
            "its descriptors pass the limit of 4,096"; "build or fetch it again");
        let mut descriptors = vec![[0; DESCRIPTOR]; count as usize];
        read(descriptors.as_flattened_mut(), table)?;
        let descriptors = descriptors.into_iter().map(Descriptor).collect();
        Ok(Self { whole: Slice::whole(file.clone())?, descriptors })
    }

    fn object(&self, descriptor: &Descriptor) -> Result<Slice> {
        let Range { start, end } = descriptor.range();
        self.whole.part(start, end - start).ok_or_else(cut_short)
    }

    /// Where the squashfs of the root filesystem is.
    pub fn root(&self) -> Result<Range<u64>> {
        let all = || self.descriptors.iter();
        ensure!(!all().any(|it| it.is(OCI_INDEX)), Unsupported, "it is an OCI-SIF";
            "build it again without --oci, or give the image that it was made from");
        let root = all().find(|it| it.is_partition(PRIMARY_SYSTEM));
        let root = root.context("it is a SIF without a root filesystem");
        let root = root.map_err(|it| it.remedy("give one that `apptainer build` has made"))?;
        match field::<4>(&root.0, 201) {
            1 => {}
            5 | 6 => bail!(Unsupported, "its root filesystem is encrypted";
                "build it again without --encrypt"),
            _ => bail!(Unsupported, "its root filesystem is no squashfs";
                "convert it with `apptainer build NEW.sif OLD.sif`"),
        }
        ensure!(!all().any(|it| it.is_partition(OVERLAY)), Unsupported,
            "it has an overlay partition, whose changes would not show";
            "remove that from a copy with `apptainer sif del`");
        self.object(root).map(|_| root.range())
    }

    /// The JSON object of this name.
    pub fn document(&self, name: &str) -> Result<Option<Slice>> {
        let found = self.descriptors.iter().find(|it| it.is(JSON) && it.name() == name.as_bytes());
        found.map(|descriptor| self.object(descriptor)).transpose()
    }
}
