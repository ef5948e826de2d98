//! What fuser logs of a mount that works as it should.

/// fuser warns of each request that is answered with ENOSYS on purpose. It also reports a reply to
/// a request that the kernel has dropped, as the kernel does with those under way at an unmount.
pub fn is_log_noise(record: &log::Record<'_>) -> bool {
    let is_late_reply = || {
        let message = record.args().to_string();
        message.starts_with("Failed to send FUSE reply") && message.ends_with("(os error 2)")
    };
    record.target().starts_with("fuser") && (record.level() != log::Level::Error || is_late_reply())
}
