//! A lower entry that is held open, so that all that is read of it comes from one inode.

use std::sync::Arc;

use layer::format::index;
use layer::{Data, Inode, LayerPlace};

use super::Lower;
use crate::sys::{Access, Errno, InodeFlags, Result, ResultExt};

pub struct OpenLower<'a> {
    lower: &'a Lower,
    inode: Arc<dyn Inode>,
    access: Access,
}

impl Lower {
    /// Only a regular file may be opened for reading.
    pub fn open(&self, access: Access) -> Result<OpenLower<'_>> {
        let inode = match self {
            Self::Dir(stack) => stack.top().inode()?,
            Self::File(file) => file.open(access)?,
        };
        Ok(OpenLower { lower: self, inode, access })
    }
}

impl OpenLower<'_> {
    pub fn place(&self) -> LayerPlace<'_> {
        self.inode.place()
    }

    /// A regular file's data, which for a metadata-only copy is further down.
    pub fn data(&self) -> Result<Arc<dyn Data>> {
        let file = self.lower.file().ok_or(Errno::ISDIR)?;
        let is_here =
            self.access == Access::Read && !self.lower.layer().marks(self.place())?.metacopy;
        Ok(if is_here { self.inode.clone() } else { file.open_data()? })
    }

    pub fn inode_flags(&self) -> Result<InodeFlags> {
        self.inode.whole_file().ok_or(Errno::NOTTY)?.inode_flags()
    }

    /// What identifies the file in the index of hard links. `number` is its number in the overlay.
    pub fn origin(&self, number: u64) -> Result<Vec<u8>> {
        /// No filesystem uses this type of handle.
        const NUMBER: u8 = 0xff;
        // Falling back after a passing error would give the file a second entry.
        let never = [
            Errno::OPNOTSUPP,
            Errno::NOSYS,
            Errno::NOTTY,
            Errno::PERM,
            Errno::ACCESS,
            Errno::INVAL,
            Errno::BADF,
            Errno::OVERFLOW,
        ];
        let root = self.lower.dir_in_layer().layer_root();
        if let Some(archive) = root.archive() {
            let (uuid, ino) = (u128::from(archive.id), self.inode.stat()?.ino);
            return Ok(index::origin(NUMBER, uuid.to_le_bytes(), &ino.to_le_bytes()));
        }
        if let Some((file, root)) = self.inode.whole_file().zip(root.whole_file()) {
            let exported = file.export_handle().unless(&never)?.filter(|it| it.1.len() <= 100);
            if let Some(((kind, handle), uuid)) =
                exported.zip(root.filesystem_uuid().unless(&never)?)
            {
                return Ok(index::origin(kind as u8, uuid, &handle));
            }
        }
        Ok(index::origin(NUMBER, [0; 16], &number.to_le_bytes()))
    }
}
