//! The names of one node. Most have one, and a file with hard links may have tens of thousands.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;

use super::Node;
use crate::sys::Name;

#[derive(Clone)]
pub struct Link {
    pub parent: Arc<Node>,
    pub name: Name,
}

impl Link {
    pub fn is(&self, parent: &Node, name: &OsStr) -> bool {
        std::ptr::eq(&*self.parent, parent) && *self.name == *name
    }
}

/// A directory's address, and a name in it.
type Key = (usize, Name);

fn key(parent: &Node, name: &OsStr) -> Key {
    (std::ptr::from_ref(parent).addr(), name.into())
}

#[derive(Default)]
pub struct Several {
    list: Vec<Link>,
    positions: HashMap<Key, usize>,
}

/// A set, whose first link stays first until it is removed.
pub enum Links {
    One(Link),
    /// `None` if there are none. A third variant would cost every node a word.
    Several(Option<Box<Several>>),
}

impl Default for Links {
    fn default() -> Self {
        Self::Several(None)
    }
}

impl std::ops::Deref for Links {
    type Target = [Link];

    fn deref(&self) -> &[Link] {
        match self {
            Self::Several(None) => &[],
            Self::One(link) => std::slice::from_ref(link),
            Self::Several(Some(several)) => &several.list,
        }
    }
}

impl Several {
    fn add(&mut self, link: Link) {
        let key = (Arc::as_ptr(&link.parent).addr(), link.name.clone());
        self.positions.entry(key).or_insert_with(|| {
            self.list.push(link);
            self.list.len() - 1
        });
    }
}

impl Links {
    pub fn has(&self, parent: &Node, name: &OsStr) -> bool {
        match self {
            Self::Several(Some(several)) => several.positions.contains_key(&key(parent, name)),
            _ => self.iter().any(|link| link.is(parent, name)),
        }
    }

    pub fn add(&mut self, link: Link) {
        *self = match std::mem::take(self) {
            Self::Several(None) => Self::One(link),
            Self::One(first) => {
                let mut several = Box::<Several>::default();
                [first, link].into_iter().for_each(|link| several.add(link));
                Self::Several(Some(several))
            }
            Self::Several(Some(mut several)) => {
                several.add(link);
                Self::Several(Some(several))
            }
        };
    }

    pub fn remove(&mut self, parent: &Node, name: &OsStr) {
        match self {
            Self::One(link) if link.is(parent, name) => *self = Self::default(),
            Self::Several(Some(several)) => {
                let Some(at) = several.positions.remove(&key(parent, name)) else { return };
                several.list.swap_remove(at);
                if let Some(moved) = several.list.get(at) {
                    several.positions.insert(key(&moved.parent, &moved.name), at);
                }
                if let [last] = &several.list[..] {
                    *self = Self::One(last.clone());
                }
            }
            _ => {}
        }
    }
}
