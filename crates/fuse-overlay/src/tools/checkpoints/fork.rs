//! Making another upper and workdir with the state of this one, or of one of its checkpoints.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use host::{Error, Result, ensure};
use layer::format::inode_key;
use layer::format::names::Namespace;
use layer::{DirLayer, Layer, Role};

use super::present::Present;
use super::{find, with_store};
use crate::checkpoints::{Area, Contents, Places, State, WHITEOUT, write_baseline};
use crate::overlay::Overlay;
use crate::sys::{self, Access, Errno, Handle, OrLog, ResultExt};
use crate::tools::make_durable;
use crate::upper::{Copier, Index, STATE_DIR, SUPERSEDED_FILE, flag_trusted_markers};

const PARTS: [&str; 2] = ["upper", "work"];

/// Makes `upper` and `work` in `dir`, durably. After an error neither is left.
pub fn fork(overlay: &Overlay, dir: &Handle, at: Option<&str>) -> Result<()> {
    let (tree, stat) = (&overlay.tree, dir.place().stat_cached()?);
    let own = tree.upper_layer().into_iter().map(|it| &it.root).chain(&overlay.work);
    let is_inside =
        own.map(|it| it.place().describe()).any(|it| dir.place().describe().starts_with(it));
    ensure!(!is_inside && !tree.layers.reading.exclusions.is_own_mount(&stat), InvalidInput,
        "a fork cannot lie inside the mount, its upper or its workdir"; "name a directory beside them");
    with_store(overlay, |store| {
        let label = at.map(|name| find(&store.history, name)).transpose()?;
        ensure!(!label.is_some_and(|it| it.is_outdated), Conflict,
            "an apply has changed the lower layer since that checkpoint";
            "restore it with --force, and fork that");
        let present = Present::look(overlay, store)?;
        let state = at.map_or_else(|| present.state(store), |_| present.state_of(store, at));
        let contents = present.contents(store)?;
        let make =
            |name| dir.mkdir(OsStr::new(name), 0o700).and_then(|()| dir.open_dir(OsStr::new(name)));
        let cannot_make = |errno| Error::io("cannot make the fork's directories", errno);
        let upper = make(PARTS[0]).map_err(cannot_make)?;
        let made = make(PARTS[1]).map_err(cannot_make).and_then(|work| {
            let filled = fill(overlay, (upper, &work), &state, &contents);
            let filled = filled.and_then(|()| Ok(dir.place().open(Access::Read)?.fsync()?));
            filled
                .inspect_err(|_| _ = dir.remove_tree(OsStr::new(PARTS[1])).or_log("remove a fork"))
        });
        made.inspect_err(|_| _ = dir.remove_tree(OsStr::new(PARTS[0])).or_log("remove a fork"))
    })
}

fn fill(
    overlay: &Overlay,
    (root, work): (Handle, &Handle),
    state: &State,
    contents: &Contents,
) -> Result<()> {
    let reading = overlay.tree.layers.reading.clone();
    let layer = Layer::new(Path::new(PARTS[0]).into(), &root, Role::Upper, reading)?;
    let layer = DirLayer { layer: Arc::new(layer), root: root.into() };
    let places = Places::new(&layer, work);
    let copied = copy_entries(&places, state, contents);
    let copied = copied.and_then(|inodes| copy_workdir(overlay, work, state, &inodes));
    copied.map_err(|errno| match errno {
        Errno::STALE => places.failure("copy", errno).remedy(
            "another program has destroyed its data; `tricklefs check` lists all such files",
        ),
        Errno::OPNOTSUPP => {
            places.failure("copy", errno).remedy("fork to a filesystem with xattrs")
        }
        _ => places.failure("copy", errno),
    })
}

/// Returns the new inode keys, by the old ones.
fn copy_entries(
    places: &Places,
    state: &State,
    contents: &Contents,
) -> sys::Result<HashMap<u64, u64>> {
    let entries = Vec::from_iter(state.area(Area::Index).chain(state.area(Area::Upper)));
    let (layer, copier) = (places.layer, Copier::new(true, true));
    let (mut sources, mut inodes) = (HashMap::default(), HashMap::default());
    for &(key, entry) in entries.iter().filter(|(key, _)| key.name().is_some()) {
        if key.area() == Area::Index {
            places.work.ensure_dir(OsStr::new(Index::DIR))?;
        }
        let source = (!entry.is_dir()).then(|| sources.insert(entry.content, key)).flatten();
        if !source.map_or(Ok(false), |source| places.link(source, key, entry))?
            && let Some(file) = places.create(key, entry)?.filter(|_| entry.has_data())
        {
            copier.copy_data(&contents.open(entry)?, &file, entry.size)?;
            file.start_writeback().or_debug("start writing a copy");
        }
    }
    let files = || entries.iter().rev().filter(|(_, entry)| entry.content != WHITEOUT);
    for (key, entry) in files() {
        let file = places.open(key, Access::Path)?;
        entry.give_to(layer, &file)?;
        inodes.insert(entry.stamp.inode, inode_key(&file.stat()?));
    }
    for (key, entry) in files().filter(|(_, it)| it.is_dir() || it.kind().is_file()) {
        let file = places.open(key, Access::Read)?;
        (entry.locks != 0).then(|| entry.lock(layer, &file)).transpose()?;
        make_durable(layer, &file)?;
    }
    inodes.remove(&0);
    Ok(inodes)
}

fn copy_workdir(
    overlay: &Overlay,
    work: &Handle,
    state: &State,
    inodes: &HashMap<u64, u64>,
) -> sys::Result<()> {
    let (state_dir, name) = (work.ensure_dir(OsStr::new(STATE_DIR))?, OsStr::new(SUPERSEDED_FILE));
    if overlay.tree.layers.reading.namespace == Namespace::Trusted {
        flag_trusted_markers(&state_dir)?;
    }
    write_baseline(&state_dir, state.baseline(), inodes)?;
    let read = |work: &Handle| {
        work.open_dir(OsStr::new(STATE_DIR))?.entry(name).open(Access::Read)?.read_all()
    };
    if let Some(bytes) = overlay.work.as_deref().map(read).transpose().found()?.flatten() {
        let file = state_dir.create_file(name, 0o600)?;
        file.write_all_at(&bytes, 0).and_then(|()| file.fsync())?;
    }
    let index = work.open_dir(OsStr::new(Index::DIR)).found()?;
    index.iter().chain([&state_dir, work]).try_for_each(sys::fsync_dir)
}
