//! The ways by which a message leaves the controller. The site chooses each program and address, and
//! users' text reaches a program only on its standard input.

use std::process::Command;

use mail_builder::MessageBuilder;
use mail_builder::headers::raw::Raw;
use xce_model::json;
use xce_model::notify::NotifyConf;

use super::message::Message;
use crate::hooks::Runner;
use crate::site_programs::{self, ProgramFailure};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    Mail,
    Command,
    Webhook,
}

impl Channel {
    pub const ALL: [Self; 3] = [Self::Mail, Self::Command, Self::Webhook];

    pub fn name(self) -> &'static str {
        ["sendmail", "the notify command", "curl, for the webhook,"][self as usize]
    }

    /// A channel that the site has not set up takes every message.
    pub fn send(
        self,
        message: &Message,
        conf: &NotifyConf,
        runner: &Runner,
    ) -> Result<(), ProgramFailure> {
        match (self, &conf.sendmail, &conf.command, &conf.webhook) {
            (Self::Mail, Some(program), _, _) if !message.to.is_empty() => {
                let mut sendmail = Command::new(program);
                sendmail.current_dir(&runner.folder).arg("-i");
                if let Some(from) = &conf.from {
                    sendmail.args(["-f", from]);
                }
                site_programs::run(
                    sendmail.arg("--").args(&message.to),
                    &mail(message, conf),
                    conf.timeout,
                )?;
            }
            (Self::Command, _, Some(line), _) => {
                runner.run(("notify", line), message.to_json(), conf.timeout)?;
            }
            (Self::Webhook, _, _, Some(url)) => {
                // The URL is a secret, so it is not among the arguments, which every user can see.
                let body =
                    json::compact(&message.to_json()).replace('\\', r"\\").replace('"', "\\\"");
                let request = format!(
                    "url = \"{url}\"\nheader = \"Content-Type: application/json\"\ndata-raw = \"{body}\"\n"
                );
                let mut curl = Command::new("curl");
                curl.args([
                    "--disable",
                    "--silent",
                    "--show-error",
                    "--fail",
                    "--globoff",
                    "--output",
                    "/dev/null",
                    "--config",
                    "-",
                ]);
                site_programs::run(&mut curl, request.as_bytes(), conf.timeout)?;
            }
            _ => {}
        }
        Ok(())
    }
}

fn mail(message: &Message, conf: &NotifyConf) -> Vec<u8> {
    let mut mail = MessageBuilder::new()
        .to(Vec::from_iter(message.to.iter().map(String::as_str)))
        .subject(format!("[XCE] {}", message.subject))
        .message_id(format!("{:032x}@{}", xce_system::random_id(), xce_system::host_name()))
        .header("Auto-Submitted", Raw::new("auto-generated"))
        .text_body(message.body());
    if let Some(from) = &conf.from {
        mail = mail.from(from.as_str());
    }
    // Writing to memory cannot fail. A program's input has Unix line ends.
    mail.write_to_string().unwrap_or_default().replace("\r\n", "\n").into()
}
