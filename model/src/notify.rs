//! Messages about jobs: what users may ask to hear of, and where the site lets messages go.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::printable;
use crate::{Invalid, invalid};

pub const MOST_RECIPIENTS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NotifyEvent {
    Start,
    /// The job has ended in any way.
    End,
    /// The job has ended without being done.
    Fail,
    Preempt,
    /// The job will run again, for any reason.
    Requeue,
    /// The job has been ended at its time limit.
    Timeout,
}

impl NotifyEvent {
    pub const ALL: [Self; 6] =
        [Self::Start, Self::End, Self::Fail, Self::Preempt, Self::Requeue, Self::Timeout];

    pub fn name(self) -> &'static str {
        ["start", "end", "fail", "preempt", "requeue", "timeout"][self as usize]
    }

    /// Parses a list of names, `all` or `none`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, Invalid> {
        let mut events = Vec::new();
        for word in text.split(',').map(|word| word.trim().to_ascii_lowercase()) {
            match Self::ALL.into_iter().find(|event| event.name() == word) {
                Some(event) => events.push(event),
                None if word == "all" => events.extend(Self::ALL),
                None if word == "none" => {}
                None => {
                    let known = Self::ALL.map(Self::name).join(", ");
                    return Err(invalid!(
                        "\"{}\" is not one of {known}, all and none",
                        printable(word)
                    ));
                }
            }
        }
        events.sort();
        events.dedup();
        Ok(events)
    }

    pub fn format_list(events: &[Self]) -> String {
        match events {
            [] => "none".into(),
            _ => Vec::from_iter(events.iter().map(|event| event.name())).join(","),
        }
    }
}

/// Accepts `name` or `name@domain`. The characters with which a mailer could be made to relay a
/// message, run a program or write a file are left out.
pub fn check_address(address: &str) -> Result<(), Invalid> {
    let is_made_of = |part: &str, marks: &str| {
        part.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
            && part.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it))
    };
    let (name, domain) = address.split_once('@').unzip();
    let is_plain =
        is_made_of(name.unwrap_or(address), "._+-") && domain.is_none_or(|it| is_made_of(it, ".-"));
    match is_plain && address.len() <= 254 {
        true => Ok(()),
        false => Err(invalid!("\"{}\" is not a mail address", printable(address))),
    }
}

/// The `[notify]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotifyConf {
    pub sendmail: Option<String>,
    pub from: Option<String>,
    /// A user's own address is their name at this domain.
    pub domain: Option<String>,
    /// Further domains at which users may name any address.
    pub allowed_domains: Vec<String>,
    /// The own addresses of users whose name does not give it.
    pub addresses: BTreeMap<String, Vec<String>>,
    pub command: Option<String>,
    pub webhook: Option<String>,
    pub timeout: Duration,
}

impl NotifyConf {
    pub fn has_channel(&self) -> bool {
        self.sendmail.is_some() || self.command.is_some() || self.webhook.is_some()
    }

    /// The settings without the command and the webhook, which may hold secrets, and without
    /// people's addresses.
    pub fn public(&self) -> Self {
        let hidden = |setting: &Option<String>| setting.as_ref().map(|_| String::new());
        Self {
            command: hidden(&self.command),
            webhook: hidden(&self.webhook),
            addresses: BTreeMap::new(),
            ..self.clone()
        }
    }

    pub fn own_addresses(&self, user: &str) -> Vec<String> {
        match (self.addresses.get(user), &self.domain) {
            (Some(listed), _) => listed.clone(),
            (None, Some(domain)) if !user.contains('@') => vec![format!("{user}@{domain}")],
            (None, _) => vec![user.into()],
        }
    }

    pub fn allows(&self, user: &str, address: &str) -> bool {
        let is_at = |allowed: &String| {
            address.split_once('@').is_some_and(|(_, it)| it.eq_ignore_ascii_case(allowed))
        };
        address == user
            || self.domain.iter().chain(&self.allowed_domains).any(is_at)
            || self.own_addresses(user).iter().any(|own| own.eq_ignore_ascii_case(address))
    }

    pub fn check_recipient(&self, user: &str, address: &str) -> Result<(), Invalid> {
        if self.allows(user, address) {
            return Ok(());
        }
        let mut allowed = self.own_addresses(user);
        allowed.extend(
            self.domain
                .iter()
                .chain(&self.allowed_domains)
                .map(|it| format!("any address at {it}")),
        );
        Err(invalid!(
            "--notify-to: the site does not let {user} send to {address}, only to {}",
            allowed.join(" or ")
        ))
    }

    /// Who gets a user's message. The settings may have changed since the addresses were checked.
    pub fn recipients(&self, user: &str, asked: &[String]) -> Vec<String> {
        let is_named = |address: &&String| *address != user && self.allows(user, address);
        let mut recipients = Vec::from_iter(asked.iter().filter(is_named).cloned());
        if recipients.is_empty() || asked.iter().any(|address| address == user) {
            recipients.extend(self.own_addresses(user));
        }
        recipients.retain(|address| check_address(address).is_ok());
        recipients.sort();
        recipients.dedup();
        recipients
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_cannot_steer_the_mailer() {
        for address in ["ann", "a.b+c@x-y.example", "_svc@example.org"] {
            assert_eq!(check_address(address), Ok(()));
        }
        for address in [
            "",
            "-oQ/tmp",
            "|sh",
            "/tmp/f",
            "a%evil.org@x.org",
            "evil!a@x.org",
            "a@b@c",
            "a@",
            "a\nBcc: b",
            "\"a@b\"@c",
        ] {
            assert!(check_address(address).is_err(), "{address:?}");
        }
    }

    #[test]
    fn a_message_goes_only_where_the_site_allows() {
        let addresses = [("bob".into(), vec!["b@home.example".into()])].into();
        let conf =
            NotifyConf { domain: Some("lab.example".into()), addresses, ..NotifyConf::default() };
        let to = |user, asked: &str| {
            conf.recipients(user, &Vec::from_iter(asked.split_whitespace().map(Into::into)))
                .join(" ")
        };
        assert_eq!(to("ann", ""), "ann@lab.example");
        assert_eq!(to("ann", "ann cy@LAB.example"), "ann@lab.example cy@LAB.example");
        assert_eq!(
            to("ann", "b@home.example root x@evil-lab.example x@lab.example.evil"),
            "ann@lab.example"
        );
        assert_eq!(to("bob", ""), "b@home.example");
    }
}
