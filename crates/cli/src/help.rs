//! The overview of `tricklefs --help`, in which the commands are grouped by who needs them.

use terminal::output::HEADING;

pub const GROUPS: [(&str, &[&str]); 4] = [
    (
        "Try a command, and keep what you want of it",
        &["run", "diff", "apply", "discard", "export", "cache"],
    ),
    ("Go back, or try another way", &["undo", "checkpoint", "log", "restore", "fork"]),
    (
        "Mount by hand, and look after mounts, a container engine's too",
        &["mount", "unmount", "status", "sync", "tune", "refresh", "upgrade"],
    ),
    ("Set up, compare and repair", &["doctor", "bench", "check", "flatten", "generate"]),
];

/// clap has one heading for all commands, so its list is replaced.
pub fn grouped(program: clap::Command) -> clap::Command {
    let mut list = String::new();
    for (title, names) in GROUPS {
        list += &format!("{HEADING}{title}:{HEADING:#}\n");
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            list += &format!("  {HEADING}{:10}{HEADING:#}  {about}\n", command.get_name());
        }
        list.push('\n');
    }
    program.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}\
         {HEADING}Options:{HEADING:#}\n{{options}}{{after-help}}"
    ))
}
