//! Checks of the kernel, the user's rights and the helper programs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fuse_overlay::{Mount, Options, Status};
use host::ids::IdKind;
use host::namespace::{self, Ids};
use host::scratch::{self, Scratch};
use host::{Context, Result, Version, ensure};
use rustix::process::geteuid;

use super::finding::Verdict::{self, Limit, Problem};
use super::finding::{Finding, in_child};

const OLDEST_KERNEL: Version = [5, 10, 0];
const FIRST_WITH_PASSTHROUGH: Version = [6, 9, 0];
const FIRST_WITH_RESEND: Version = [6, 9, 0];

pub fn examine() -> Result<Vec<Finding>> {
    let mut findings = vec![Finding::new("kernel", Problem, kernel())];
    let faults = Mount::check_kernel().map(|()| "none known that needs a slower mode".to_owned());
    findings.push(Finding::new("kernel faults", Limit, faults));
    findings.push(Finding::new("restart", Limit, restart()));
    findings.push(Finding::new("request timeout", Limit, request_timeout()));
    let device = Mount::check_device().map(|()| "can be opened".to_owned());
    let has_device = device.is_ok();
    findings.push(Finding::new("/dev/fuse", Problem, device));
    findings.push(Finding::new("fusermount3", Limit, fusermount()));
    findings.extend(in_child(|| inside_namespace(has_device))?);
    if has_device {
        let works = findings.iter().any(|it| it.check == "run" && it.verdict == Verdict::Ok);
        let direct = || trial_mount("").map(|_| "mounts in this namespace".to_owned());
        findings.extend(in_child(|| {
            vec![Finding::new("mount", if works { Limit } else { Problem }, direct())]
        })?);
    }
    Ok(findings)
}

fn inside_namespace(has_device: bool) -> Vec<Finding> {
    // Subordinate ids are looked up by uid, which is about to change.
    let subordinate = subordinate_ids();
    let ids = match namespace::enter() {
        Ok(ids) => ids,
        Err(error) => return vec![Finding::new("user namespaces", Limit, Err(error))],
    };
    let (namespaces, subordinate) = match ids {
        Ids::All => ("not needed as root", Ok("not needed as root".to_owned())),
        Ids::Inherited => ("already inside one", Ok("those of this namespace".to_owned())),
        Ids::Subordinate => ("allowed", subordinate),
        Ids::Single => ("allowed", subordinate.and_then(|_| Err(mapper_failed()))),
    };
    let mut findings = vec![
        Finding::new("user namespaces", Limit, Ok(namespaces.to_owned())),
        Finding::new("subordinate ids", Limit, subordinate),
    ];
    if has_device {
        let private = trial_mount("").map(|_| "mounts in a namespace of its own".to_owned());
        findings.push(Finding::new("passthrough", Limit, passthrough(ids)));
        findings.push(Finding::new("run", Limit, private));
        findings.push(Finding::new("syncfs", Limit, syncfs()));
        // This comes last, as the filter stays.
        let held = sandbox::run::hold_syncs().map(|_| "a barrier with --keep".to_owned());
        findings.push(Finding::new("syncfs in run", Limit, held));
    }
    findings
}

fn mapper_failed() -> host::Error {
    host::failure!(Other, "newuidmap or newgidmap failed, so `run` has only one id";
        "they must be setuid root, which no_new_privs and nosuid mounts undo")
}

fn kernel() -> Result<String> {
    let (release, [major, minor, _]) = (host::kernel_release(), OLDEST_KERNEL);
    ensure!(host::kernel_version() >= OLDEST_KERNEL, Unsupported, "Linux {release} is too old";
        "upgrade to {major}.{minor} or later");
    Ok(format!("Linux {release}"))
}

fn restart() -> Result<String> {
    let [major, minor, _] = FIRST_WITH_RESEND;
    ensure!(host::kernel_version() >= FIRST_WITH_RESEND, Unsupported,
        "a crash of its server ends a mount, though `upgrade` works";
        "use Linux {major}.{minor} or later");
    Ok("a mount outlives a crash of its server".to_owned())
}

/// The kernel ends a whole mount if one request takes longer than the smaller of these.
fn request_timeout() -> Result<String> {
    let read = |name| {
        let seconds: u32 =
            fs::read_to_string(format!("/proc/sys/fs/fuse/{name}")).ok()?.trim().parse().ok()?;
        (seconds > 0).then(|| format!("fs.fuse.{name} is {seconds} s"))
    };
    let set: Vec<_> =
        ["default_request_timeout", "max_request_timeout"].into_iter().filter_map(read).collect();
    ensure!(set.is_empty(), Unsupported,
        "{}, so a slow copy-up, fsync or lower ends the whole mount", set.join(" and ");
        "as root, set that to 0 with sysctl, or to more than any request takes");
    Ok("none".to_owned())
}

fn syncfs() -> Result<String> {
    ensure!(trial_mount("fsync=1")?.syncfs_is_barrier, Unsupported,
        "no barrier on a mount, as that takes Linux 7.4 and real root";
        "follow rpm, ostree or `sync -f` with `tricklefs sync`");
    Ok("a barrier".to_owned())
}

fn fusermount() -> Result<String> {
    let Some(program) = host::find_program("fusermount3") else {
        ensure!(geteuid().is_root(), Unsupported, "missing, so mounts need a user namespace";
            "install the fuse3 package");
        return Ok("not needed as root".to_owned());
    };
    let (found, shown) = (fs::metadata(&program)?, program.display());
    // Seen from a user namespace, root's programs belong to nobody, so the owner says nothing.
    ensure!(geteuid().is_root() || found.mode() & libc::S_ISUID != 0, Unsupported,
        "{shown} is not setuid, so mounts need a user namespace";
        "as root, run `chmod u+s {shown}`");
    Ok(shown.to_string())
}

fn subordinate_ids() -> Result<String> {
    let [uids, gids] = [IdKind::User, IdKind::Group].map(|kind| {
        host::accounts::subordinate_ids(kind).iter().map(|range| range.len()).sum::<usize>()
    });
    ensure!(uids > 0 && gids > 0, Unsupported, "you have none, so `run` has only one id";
        "as root, run `usermod --add-subuids RANGE --add-subgids RANGE USER` with a free range \
         such as 100000-165535");
    ensure!(
        namespace::mapping_program(IdKind::User).and(namespace::mapping_program(IdKind::Group)).is_some(),
        Unsupported, "newuidmap or newgidmap is missing, so `run` has only one id";
        "install the uidmap or shadow-utils package");
    Ok(format!("{uids} uids and {gids} gids"))
}

fn passthrough(ids: Ids) -> Result<String> {
    let [major, minor, _] = FIRST_WITH_PASSTHROUGH;
    let remedy = if ids != Ids::All {
        "mount as real root, or speed up small appends with writeback=1".to_owned()
    } else if host::kernel_version() < FIRST_WITH_PASSTHROUGH {
        format!("upgrade to Linux {major}.{minor} or later")
    } else {
        "use a kernel with CONFIG_FUSE_PASSTHROUGH, and an upper that is not itself stacked"
            .to_owned()
    };
    ensure!(trial_mount("io=passthrough").is_ok_and(|status| status.io == "passthrough"), Unsupported,
        "io=passthrough falls back to the default"; "{remedy}");
    Ok("io=passthrough works".to_owned())
}

/// Mounts, writes a file and unmounts. Returns what the mount said of itself.
fn trial_mount(settings: &str) -> Result<Status> {
    let scratch = Scratch::new(&scratch::default_parent(), "tricklefs-doctor")?;
    // Ubuntu's AppArmor profile lets fusermount3 mount below /tmp, but not below /var/tmp.
    let in_tmp = Scratch::new("/tmp".as_ref(), "tricklefs-doctor").ok();
    let merged = in_tmp.as_ref().unwrap_or(&scratch).path().join("merged");
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| scratch.path().join(name));
    [&lower, &upper, &work, &merged].into_iter().try_for_each(fs::create_dir)?;
    let mut options = Options::new().lower(lower).upper(&upper).work(work);
    options.parse(format!("volatile,{settings}"))?;
    let mount = Mount::new(&options, &merged)?;
    fs::write(merged.join("trial"), "trial").context("cannot write through a trial mount")?;
    let status = mount.status();
    mount.detach()?;
    mount.drain(None)?;
    ensure!(fs::read(upper.join("trial"))? == b"trial", Other, "a trial mount lost a write");
    Ok(status)
}
