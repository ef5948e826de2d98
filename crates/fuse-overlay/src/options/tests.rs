//! Tests of the parser.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use nix::mount::MsFlags;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

#[track_caller]
fn parsed(text: impl AsRef<OsStr>) -> Options {
    let mut options = Options::new();
    assert_eq!(options.parse(text).unwrap(), [""; 0]);
    options
}

fn paths<const N: usize>(names: [&str; N]) -> Vec<PathBuf> {
    names.map(PathBuf::from).into()
}

fn names() -> Vec<&'static str> {
    Options::known().map(|(name, _)| name).collect()
}

#[test]
fn what_engines_pass() {
    let options = parsed("lowerdir=l/A:l/../B/,upperdir=U,workdir=W,,volatile,private,dev,suid,");
    let lowers: Vec<_> = options.lowers.iter().map(|path| path.as_os_str()).collect();
    assert_eq!(lowers, ["l/A", "l/../B/"], "paths are never normalised");
    assert_eq!((options.upper, options.work), (Some("U".into()), Some("W".into())));
    assert!(options.volatile);
}

#[test]
fn escapes_and_quotes() {
    let options = parsed(r#"lowerdir=a\:b:c\,d:e\\:f\x2dg:h"i,upperdir="u,v",workdir=w:x=y"#);
    assert_eq!(options.lowers, paths(["a:b", "c,d", r"e\", r"f\x2dg", "h\"i"]));
    assert_eq!((options.upper, options.work), (Some("u,v".into()), Some("w:x=y".into())));
    let options = parsed(r#"context="u:r:t:s0:c1,c2",ro,context=u:r:t:s0,rootcontext=a:b:c"#);
    let contexts = [("context", "u:r:t:s0".to_owned()), ("rootcontext", "a:b:c".to_owned())];
    assert_eq!(options.mount.contexts, contexts);
    assert!(options.read_only);
}

#[test]
fn data_layers_and_appended_layers() {
    let options = parsed("lowerdir=old::older,lowerdir=a:b::c::d,lowerdir+=e:f,datadir+=g");
    assert_eq!(options.lowers, paths(["a", "b", "e:f"]));
    assert_eq!(options.data_lowers, paths(["c", "d", "g"]));
}

#[test]
fn id_maps_and_squashing() {
    let options = parsed("uidmapping=:0:1:1000:1000:0:1,gidmapping=0:0:4294967295");
    let range = |on_disk, shown, count| IdRange { on_disk, shown, count };
    assert_eq!(options.uids.map, [range(0, 1, 1000), range(1000, 0, 1)]);
    assert_eq!(options.gids.map, [range(0, 0, u32::MAX)]);
    for text in ["squash_to_root,squash_to_uid=7", "squash_to_uid=7,squash_to_root"] {
        let options = parsed(text);
        assert_eq!((options.uids.squash, options.gids.squash), (Some(7), Some(0)), "{text}");
    }
}

#[test]
fn each_option_reaches_its_field() {
    type Holds = fn(&Options) -> bool;
    let cases: &[(&str, Holds)] = &[
        ("fsync=0", |it| it.volatile),
        ("index=on", |it| it.index),
        ("userxattr", |it| it.userxattr),
        ("redirect_dir=off", |it| it.redirect_dir == RedirectDir::Follow),
        ("redirect_dir=nofollow", |it| it.redirect_dir == RedirectDir::NoFollow),
        ("xattr_permissions=1", |it| it.xattr_permissions == Some(OwnerOverride::Security)),
        ("xattr_permissions=2", |it| it.xattr_permissions == Some(OwnerOverride::Containers)),
        ("unmapped_to_root", |it| it.unmapped_to_root),
        ("static_nlink", |it| it.static_nlink),
        ("noacl", |it| !it.acl),
        ("noxattrs=1", |it| !it.xattrs),
        ("ino32_t", |it| it.ino32),
        ("io=passthrough", |it| it.io == IoMode::Passthrough),
        ("writeback=1", |it| it.writeback_cache),
        ("timeout=0.5", |it| it.timeout == Duration::from_millis(500)),
        ("threaded=0", |it| it.threads == Some(1)),
        ("max_threads=3", |it| it.threads == Some(3)),
        ("flush_rate=1.5m", |it| it.budget.flush_rate == Some(3 << 19)),
        ("flush_age=500ms", |it| it.budget.flush_age == Duration::from_millis(500)),
        ("disable=no_open:killpriv_v2", |it| it.disabled == [Feature::NoOpen, Feature::KillprivV2]),
        ("log_file=a", |it| it.log_file() == Some(Path::new("a"))),
        ("allow_root", |it| it.mount.access == Some(Access::OwnerAndRoot)),
        ("fsname=image", |it| it.mount.source() == "image"),
    ];
    for (text, holds) in cases {
        assert!(holds(&parsed(text)) && !holds(&Options::new()), "{text}");
    }
}

#[test]
fn mount_flags_override_their_defaults() {
    let bits = |text, as_root| parsed(text).mount.bits(as_root);
    let quiet = MsFlags::MS_NOATIME | MsFlags::MS_NODEV;
    assert_eq!(bits("", true), quiet);
    assert_eq!(bits("", false), quiet | MsFlags::MS_NOSUID);
    assert_eq!(bits("nosuid,noexec,exec", true), quiet | MsFlags::MS_NOSUID);
    assert_eq!(bits("dev,suid,strictatime,relatime", false), MsFlags::MS_RELATIME);
}

/// All but the words that the options were given in.
fn effect(options: Options) -> String {
    format!("{:?}", Options { given: Vec::new(), ..options })
}

#[test]
fn noise_changes_nothing() {
    let noise = "defaults,rw,noauto,nofail,user=me,_netdev,x-systemd.requires=a,X-mount.mkdir,\
                 xino,xino=auto,nfs_export=off,uuid=null,fast_ino=1,default_permissions";
    assert_eq!(effect(parsed(noise)), effect(Options::new()));
}

#[test]
fn unknown_options_warn_and_suggest() {
    let warnings = Options::new().parse("uperdir=u,flush-rate=1M,zzz,lowerdir=a,b/c").unwrap();
    let expected = [
        "'uperdir=u'; did you mean upperdir?",
        "'flush-rate=1M'; did you mean flush_rate?",
        "'zzz'",
        r"'b/c'; write \, for a comma in a path",
    ];
    assert_eq!(warnings, expected.map(|end| format!("ignoring unknown option {end}")));
}

#[test]
fn bad_values_are_refused_by_name_and_change_nothing() {
    let refused = r#"lowerdir lowerdir= lowerdir=a: lowerdir=:a lowerdir=::a lowerdir=a:::b
        lowerdir=a::b:c lowerdir+= upperdir= index=maybe redirect_dir=yes xino=2 volatile=1 ro=0
        nfs_export=on verity=require remount plugins=x io=fast timeout=-1 timeout=nan threaded=2
        uidmapping=0:1 uidmapping= uidmapping=0:0:0 uidmapping=2:0:4294967295 gidmapping=a:b:c
        uidmapping=0:0:10:5:100:1 uidmapping=0:0:10:100:5:1 squash_to_uid=-1 squash_to_gid=4294967295
        xattr_permissions=3 flush_rate=fast max_dirty disable=nothing max_threads=0 context="a
        context="a"b context=a\"b fsname="#;
    for text in refused.split_whitespace() {
        let mut options = Options::new();
        let error = options.parse(format!("noacl,{text}")).expect_err(text).to_string();
        assert!(error.contains(text.split('=').next().unwrap()), "{text}: {error}");
        assert!(options.acl, "{text}");
    }
}

#[test]
fn options_that_do_not_fit_together() {
    for text in
        ["upperdir=u,workdir=w", "lowerdir=a,upperdir=u", "lowerdir=a,io=passthrough,writeback=1"]
    {
        assert!(parsed(text).check().is_err(), "{text}");
    }
    parsed("lowerdir=a,workdir=w").check().unwrap();
}

#[test]
fn the_table_names_each_option_once() {
    let names = names();
    assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
    assert!(writeback::Budget::OPTIONS.iter().all(|name| names.contains(name)));
}

fn any_path() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![select(&b",:\\\"=/ "[..]), 1..=u8::MAX], 1..8)
}

fn escaped(path: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| b",:\\\"".contains(byte).then_some(b'\\').into_iter().chain([*byte]);
    path.iter().flat_map(escape).collect()
}

fn any_option() -> impl Strategy<Value = String> {
    let values = [
        "", "=", "=0", "=on", "=2", "=1e999", "=-0", "=a:b", "=a::b", "=1:2:3", "=64M", "=\"a,b\"",
    ];
    (select(names()), select(values.to_vec())).prop_map(|(name, value)| format!("{name}{value}"))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_path_survives_escaping(
        lowers in vec(any_path(), 1..4),
        data in vec(any_path(), 0..3),
        upper in any_path(),
    ) {
        let mut text = b"lowerdir=".to_vec();
        text.extend(lowers.iter().map(|path| escaped(path)).collect::<Vec<_>>().join(&b':'));
        data.iter().for_each(|path| text.extend([b"::".to_vec(), escaped(path)].concat()));
        text.extend([b",upperdir=".to_vec(), escaped(&upper), b",ro".to_vec()].concat());
        let options = parsed(OsString::from_vec(text));
        let bytes = |path: &PathBuf| path.as_os_str().as_bytes().to_vec();
        prop_assert_eq!(options.lowers.iter().map(bytes).collect::<Vec<_>>(), lowers);
        prop_assert_eq!(options.data_lowers.iter().map(bytes).collect::<Vec<_>>(), data);
        prop_assert_eq!(options.upper.as_ref().map(bytes), Some(upper));
        prop_assert!(options.read_only);
    }

    #[test]
    fn one_list_equals_repeated_lists(items in vec(any_option(), 0..4)) {
        let (mut together, mut apart) = (Options::new(), Options::new());
        let each: Result<Vec<_>> = items.iter().map(|item| apart.parse(item)).collect();
        prop_assert_eq!(together.parse(items.join(",")).is_ok(), each.is_ok());
        let expected = if each.is_ok() { apart } else { Options::new() };
        prop_assert_eq!(effect(together), effect(expected));
    }

    #[test]
    fn any_bytes_give_messages_of_one_line(name in select(names()), rest in vec(any_path(), 0..40)) {
        let text = OsString::from_vec([name.as_bytes(), &rest.concat()].concat());
        let messages = Options::new().parse(text).unwrap_or_else(|error| vec![error.to_string()]);
        prop_assert!(messages.iter().all(|line| !line.contains(char::is_control)), "{messages:?}");
    }
}
