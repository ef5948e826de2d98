//! The manual's pages on commands, mount options and metrics, from their definitions.

use clap::{Arg, Command, CommandFactory};
use fuse_overlay::Options;
use terminal::exit;

use crate::{engine, help, mount_options, status};

const NOTICE: &str =
    "<!-- Written by `tricklefs generate reference docs/reference`. Edit the code, not this. -->";

/// The name and the text of each.
pub fn pages(program: &Command) -> [(&'static str, String); 3] {
    let pages =
        [("commands.md", commands(program)), ("options.md", options()), ("metrics.md", metrics())];
    pages.map(|(name, text)| (name, format!("{NOTICE}\n\n{text}")))
}

/// Keeps Markdown from reading anything but the code spans.
fn prose(text: impl ToString) -> String {
    let escape = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('*', r"\*").replace('<', r"\<").replace('$', r"\$"),
        _ => part.to_owned(),
    };
    Vec::from_iter(text.to_string().split('`').enumerate().map(escape)).join("`")
}

fn commands(program: &Command) -> String {
    let mut page = format!(
        "# Commands\n\n`tricklefs COMMAND --help` prints the same, with examples. \
         A sub-heading there that several commands have is under [Shared flags](#shared-flags) here.\n\n{}\n",
        exit::HELP
    );
    let has = |command: &Command, heading: &str| {
        command.get_arguments().any(|arg| arg.get_help_heading() == Some(heading))
    };
    let users =
        |heading: &str| Vec::from_iter(program.get_subcommands().filter(|it| has(it, heading)));
    let is_shared = |arg: &Arg| arg.get_help_heading().is_some_and(|it| users(it).len() > 1);
    for (title, names) in help::GROUPS {
        page += &format!("\n## {title}\n");
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let name = command.get_name();
            page += &format!("\n### {name}\n");
            let forms = command.get_subcommands().filter(|it| !it.is_hide_set());
            let mut forms: Vec<_> =
                forms.map(|it| (format!("{name} {}", it.get_name()), it)).collect();
            forms.extend(forms.is_empty().then(|| (name.to_owned(), command)));
            for (words, form) in forms {
                page += &describe(form.clone().bin_name(format!("tricklefs {words}")), &is_shared);
            }
        }
    }
    page +=
        &format!("\n## The fuse-overlayfs form\n{}", describe(engine::Args::command(), &is_shared));
    page += "\n## Shared flags\n";
    let mut headings = Vec::new();
    for arg in program.get_subcommands().flat_map(Command::get_arguments).filter(|it| is_shared(it))
    {
        headings.extend(arg.get_help_heading().filter(|it| !headings.contains(it)));
    }
    for heading in headings {
        let users = users(heading);
        let names = Vec::from_iter(users.iter().map(|it| format!("`{}`", it.get_name())));
        let flags = users[0].get_arguments().filter(|arg| arg.get_help_heading() == Some(heading));
        page += &format!("\n**{heading}:** {}\n\n", names.join(", "));
        page.extend(flags.map(item));
    }
    page
}

fn describe(mut command: Command, is_shared: &dyn Fn(&Arg) -> bool) -> String {
    let own = command.get_arguments().filter(|arg| !arg.is_hide_set() && !is_shared(arg));
    let items: String = own.map(item).collect();
    let about = command.get_long_about().or(command.get_about()).map(prose).unwrap_or_default();
    let (summary, rest) = about.split_once("\n\n").unwrap_or((&about, ""));
    let about = format!("{summary}. {rest}");
    let usage = command.render_usage().to_string().replace("Usage: ", "");
    format!("\n`{}`\n\n{}\n\n{items}", usage.replace("\n       ", "`, `"), about.trim_end())
}

fn item(arg: &Arg) -> String {
    let short = arg.get_short().map(|letter| format!("-{letter}"));
    let flags = Vec::from_iter(short.into_iter().chain(arg.get_long().map(|it| format!("--{it}"))));
    let takes_value = arg.get_action().takes_values();
    let value = arg.get_value_names().filter(|_| takes_value).map(|names| names.join(" "));
    let form = format!("{} {}", flags.join(", "), value.unwrap_or_default());
    let mut text =
        format!("- `{}`: {}", form.trim(), arg.get_help().map(prose).unwrap_or_default());
    if takes_value {
        let values = arg.get_possible_values();
        if let Some(list) =
            values.iter().map(|it| it.get_name().to_owned()).reduce(|a, b| a + ", " + &b)
        {
            text += &format!(" [one of: {list}]");
        }
        text.extend(
            arg.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())),
        );
    }
    text + "\n"
}

fn options() -> String {
    let mut page = format!("# Mount options\n\n{}\n", prose(mount_options::SYNTAX));
    for group in Options::REFERENCE {
        page += &format!("\n## {}\n\n", group.title);
        page.extend(
            group.options.iter().map(|it| format!("- `{}`: {}\n", it.form, prose(it.text))),
        );
    }
    page
}

fn metrics() -> String {
    let mut page = String::from(
        "# Metrics\n\n`tricklefs status --prometheus` prints these. Each has the labels `mountpoint` and `id`, \
         which no restart or upgrade changes. Those that end in `_total` are counters.\n\n",
    );
    for line in status::metrics_without_mounts().lines() {
        if let Some((name, help)) = line.strip_prefix("# HELP ").and_then(|it| it.split_once(' ')) {
            page += &format!("- `{name}`: {}\n", prose(help));
        }
    }
    page
}
