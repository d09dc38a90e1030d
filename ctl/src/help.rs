//! The top of `xcectl --help`, which lists the commands by what people do with them.

use std::fmt::Write;

use clap::Command;

#[rustfmt::skip]
const GROUPS: &[(&str, &[&str])] = &[
    ("Start jobs", &["submit", "run", "alloc", "resubmit", "flow"]),
    ("Follow jobs", &["jobs", "show", "why", "logs", "wait", "results"]),
    ("Control jobs",
        &["cancel", "update", "hold", "release", "suspend", "resume", "requeue", "signal", "checkpoint", "resize"]),
    ("Work inside a job", &["shell", "forward", "ssh-config", "tasks", "members", "rsh"]),
    ("Look at the cluster",
        &["top", "web", "hosts", "gpus", "queues", "accounts", "resources", "reservations", "usage", "events", "cluster"]),
    ("Get set up", &["login", "access", "doctor", "compat"]),
    ("Administer the cluster",
        &["host", "queue", "resource", "reload", "controller", "backup", "shutdown", "replay"]),
];

/// A command that is in no group is listed under this heading, and fails a test.
const UNGROUPED: &str = "Other commands";

/// Gives the program a help text with groups, which clap has only for options.
pub fn grouped(mut program: Command) -> Command {
    program.build();
    let shown = || program.get_subcommands().filter(|command| !command.is_hide_set());
    let names = || shown().map(Command::get_name).filter(|name| *name != "help");
    let is_grouped = |name: &&str| GROUPS.iter().any(|(_, members)| members.contains(name));
    let ungrouped = Vec::from_iter(names().filter(|name| !is_grouped(name)));
    let groups = GROUPS.iter().copied().chain([(UNGROUPED, &ungrouped[..])]);
    let width = names().map(str::len).max().unwrap_or_default();
    let (header, literal) = (program.get_styles().get_header(), program.get_styles().get_literal());

    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n\n");
    for (heading, members) in groups.filter(|(_, members)| !members.is_empty()) {
        let _ = writeln!(template, "{header}{heading}:{header:#}");
        for command in members.iter().filter_map(|name| program.find_subcommand(name)) {
            let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
            let _ = writeln!(template, "  {literal}{name:width$}{literal:#}  {about}");
        }
        template.push('\n');
    }
    let _ = write!(template, "{header}Options:{header:#}\n{{options}}{{after-help}}");
    program.help_template(template)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_exactly_one_group() {
        let program = crate::command();
        let shown = program.get_subcommands().filter(|command| !command.is_hide_set());
        let mut commands = Vec::from_iter(shown.map(Command::get_name));
        let mut listed = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| *names).copied());
        commands.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, commands);
    }

    #[test]
    fn a_command_without_a_group_is_still_listed() {
        let program = crate::command().subcommand(Command::new("novel").about("Does more"));
        let help = grouped(program).render_help().to_string();
        assert!(help.contains("Start jobs:\n  submit "), "{help}");
        assert!(help.contains("Other commands:\n  novel "), "{help}");
    }
}
