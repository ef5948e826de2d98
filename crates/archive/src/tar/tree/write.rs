//! Writing a tree as an index. A directory's entries get records side by side.

use host::Result;
use host::fs::FileType;

use super::Tree;
use super::borrow::no_such_file;
use super::nodes::{Content, Id, Node, ROOT};
use crate::tar::index::{HEADER, MAGIC, RECORD, ROW, Record, Status};

/// A node's record, and how many names it has.
#[derive(Clone, Copy, Default)]
struct Numbered {
    record: u32,
    names: u32,
}

impl Tree {
    /// `length` is that of the archive, and `data` a hash that stands for its data.
    pub fn into_index(self, length: u64, data: u64) -> Result<Vec<u8>> {
        if let Some(target) = self.borrowed.keys().min() {
            return Err(no_such_file(target));
        }
        let (order, numbers) = self.number();
        let mut index = vec![0; HEADER + order.len() * RECORD];
        for (at, &id) in order.iter().enumerate() {
            let record =
                self.write_node(&self.nodes[id], numbers[id as usize].names, &numbers, &mut index);
            index[HEADER + at * RECORD..][..RECORD].copy_from_slice(&record.encode());
        }
        let id = layer::format::digest(&[layer::hash(&index), data]);
        index[..32]
            .copy_from_slice(&[&MAGIC[..], &id.to_le_bytes(), &length.to_le_bytes()].concat());
        index.extend(length.to_le_bytes());
        Ok(index)
    }

    /// The nodes that have a name, breadth first.
    fn number(&self) -> (Vec<Id>, Vec<Numbered>) {
        let (mut order, mut numbers) = (vec![ROOT], vec![Numbered::default(); self.nodes.count()]);
        let mut done = 0;
        while let Some(&dir) = order.get(done) {
            for (_, child) in self.nodes[dir].children() {
                let numbered = &mut numbers[child as usize];
                if numbered.names == 0 {
                    numbered.record = order.len() as u32;
                    order.push(child);
                }
                numbered.names += 1;
            }
            done += 1;
        }
        (order, numbers)
    }

    /// Appends what does not fit in the record. The limits keep every position within 32 bits.
    fn write_node(
        &self,
        node: &Node,
        names: u32,
        numbers: &[Numbered],
        index: &mut Vec<u8>,
    ) -> Record {
        let kind = node.kind();
        let perm = if kind == FileType::Symlink { 0o777 } else { node.status.perm };
        let mut record = Record {
            kind,
            status: Status { perm, ..node.status },
            is_implied: node.is_implied,
            nlink: names,
            count: 0,
            size: 0,
            filled: 0,
            content: index.len() as u64,
            xattrs: 0,
        };
        match &node.content {
            Content::Directory(listing) => {
                let mut name_at = index.len() + listing.len() * ROW;
                for (name, child) in node.children() {
                    let fields = [name_at as u32, numbers[child as usize].record];
                    index.extend(fields.map(u32::to_le_bytes).as_flattened());
                    index.extend([
                        name.len() as u8,
                        (self.nodes[child].kind().as_raw_mode() >> 12) as u8,
                    ]);
                    name_at += name.len();
                }
                node.children().for_each(|(name, _)| index.extend(name));
                let subdirs = node.children().filter(|&(_, child)| self.nodes[child].is_dir());
                (record.nlink, record.count) = (2 + subdirs.count() as u32, listing.len() as u32);
                record.size = (index.len() as u64 - record.content).max(1).next_multiple_of(4096);
            }
            Content::File { size, extents } => {
                for extent in extents {
                    let fields = [extent.offset, extent.length, extent.position];
                    index.extend(fields.map(u64::to_le_bytes).as_flattened());
                    record.filled += extent.length;
                }
                (record.size, record.count) = (*size, extents.len() as u32);
            }
            Content::Symlink(target) => {
                index.extend(target);
                record.size = target.len() as u64;
            }
            Content::Special(_, rdev) => record.content = *rdev,
        }
        if !node.xattrs.is_empty() {
            record.xattrs = index.len() as u64;
            index.extend((node.xattrs.len() as u32).to_le_bytes());
            for (name, value) in &node.xattrs {
                index.extend(
                    [name.len(), value.len()].map(|it| (it as u32).to_le_bytes()).as_flattened(),
                );
                index.extend(name.iter().chain(value));
            }
        }
        record
    }
}
