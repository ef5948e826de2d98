//! What a mount keeps in its workdir is bounded too.

use rustix::fs::{FallocateFlags, IFlags, fallocate, ioctl_getflags, ioctl_setflags};

use super::*;

fn held(f: &Fixture) -> u64 {
    let sizes = sh(&format!("du -skc {} {}", f.upper.display(), f.work.display()));
    1024 * sizes.split_whitespace().rev().nth(1).unwrap().parse::<u64>().unwrap()
}

/// The oracle is a disk of the cap's size: what fits there fits here, and no more is held.
#[test]
fn the_files_that_renames_keep_take_room_and_give_it_back() {
    const CAP: u64 = 32 * MIB;
    for restarts in [false, true] {
        capped().option("max_size=32M,flush_age=1h,flush_rate=4K").run(|f| {
            f.lower(&[]);
            f.mount();
            let (mut random, mut sizes) = (fastrand::Rng::with_seed(7), [0; 4]);
            for round in 0..24 {
                let (slot, new) = (round % sizes.len(), random.u64(2 * MIB + 8192..3 * MIB));
                let others = sizes.iter().sum::<u64>() - sizes[slot];
                let old = random.u64(CAP / 2..CAP - others - new - 2 * SLACK);
                fallocate(File::create(slot.to_string()).unwrap(), FallocateFlags::empty(), 0, old)
                    .unwrap();
                write("new", vec![7; new as usize]);
                rename("new", slot.to_string());
                sizes[slot] = new;
                if restarts && round % 5 == 0 && f.can(Ability::Resend) {
                    f.kill_server();
                }
                assert!(held(f) <= CAP + 2 * SLACK, "{} bytes in round {round}", held(f));
            }
            succeed(tricklefs().args(["tune", ".", "flush_rate=off"]));
            eventually("only the new files show", || used(f) < sizes.iter().sum::<u64>() + SLACK);
        });
    }
}

#[test]
fn a_call_that_is_repeated_adds_one_record_to_the_baseline() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let lower =
            f.lower(&["locked/deleted=1", "locked/changed=2", "locked/replaced=3", "vanishes=4"]);
        f.mount();
        f.allow_lower_changes();
        write("source", "5");
        stat("vanishes");
        remove(lower.join("vanishes"));
        remove("vanishes");
        let locked = File::open("locked").unwrap();
        let flags = ioctl_getflags(&locked).unwrap();
        ioctl_setflags(&locked, flags | IFlags::IMMUTABLE).unwrap();
        let size_after = |rounds: u32| {
            for _ in 0..rounds {
                fails(Errno::PERM, std::fs::remove_file("locked/deleted"));
                fails(Errno::PERM, try_append("locked/changed", "more"));
                fails(Errno::PERM, std::fs::rename("source", "locked/replaced"));
                write("vanishes", "");
                remove("vanishes");
            }
            stat(f.work.join("tricklefs.1/baseline")).len()
        };
        assert_eq!(size_after(1), size_after(20));

        // The change that gets through at last has its true base.
        ioctl_setflags(&locked, flags).unwrap();
        append("locked/changed", "more");
        remove("locked/deleted");
        succeed(tricklefs().arg("apply").arg(&f.mountpoint));
        assert_eq!(tree(lower), ["locked/changed=2more", "locked/replaced=3", "source=5"]);
    });
}

#[test]
fn the_baseline_counts_and_cannot_fill_the_cap() {
    capped().option("max_size=96K").run(|f| {
        populate(f.lower(&[]), &Vec::from_iter((0..1000).map(|n| format!("dir/{n}="))));
        f.mount();
        remove("dir");
        let baseline = stat(f.work.join("tricklefs.1/baseline")).len();
        assert!(
            (12 << 10..13 << 10).contains(&baseline) && used(f) == 4096 + (12 << 10),
            "{baseline}"
        );
        write("new", "fits");
        succeed(tricklefs().arg("apply").arg(&f.mountpoint));
        f.allow_lower_changes();
        assert_eq!(tree(&f.lowers[0]), ["new=fits"]);
    });
}
