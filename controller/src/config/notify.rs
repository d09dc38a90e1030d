//! The `[notify]` table.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use xce_model::notify::{NotifyConf, check_address};
use xce_model::units::Span;

use super::checks::{ConfigError, at, require};

const USUAL_SENDMAIL: &str = "/usr/sbin/sendmail";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NotifySettings {
    sendmail: Option<String>,
    from: Option<String>,
    domain: Option<String>,
    allowed_domains: Vec<String>,
    addresses: BTreeMap<String, Vec<String>>,
    command: Option<String>,
    webhook: Option<String>,
    timeout: Option<Span>,
}

impl NotifySettings {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let key = |key: &str, check| at(&[&"notify", &key], check);
        let domain = |name: &String| {
            require(
                check_address(&format!("a@{name}")).is_ok(),
                "write a domain, such as \"example.org\"",
            )
        };
        key("from", self.from.iter().try_for_each(|it| check_address(it)))?;
        key("domain", self.domain.iter().try_for_each(domain))?;
        key("allowed_domains", self.allowed_domains.iter().try_for_each(domain))?;
        key("addresses", self.addresses.values().flatten().try_for_each(|it| check_address(it)))?;
        let is_url = |url: &String| {
            let has_scheme = url.starts_with("https://") || url.starts_with("http://");
            has_scheme
                && url.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte))
        };
        key(
            "webhook",
            require(
                self.webhook.iter().all(is_url),
                "write a URL that starts with https:// or http://",
            ),
        )?;
        key("timeout", require(self.timeout != Some(Span::default()), "the timeout cannot be zero"))
    }

    pub fn conf(&self) -> NotifyConf {
        let has_other_channel = self.command.is_some() || self.webhook.is_some();
        let usual = || {
            (!has_other_channel && Path::new(USUAL_SENDMAIL).exists())
                .then(|| USUAL_SENDMAIL.into())
        };
        NotifyConf {
            sendmail: self.sendmail.clone().or_else(usual).filter(|path| !path.is_empty()),
            from: self.from.clone(),
            domain: self.domain.clone(),
            allowed_domains: self.allowed_domains.clone(),
            addresses: self.addresses.clone(),
            command: self.command.clone(),
            webhook: self.webhook.clone(),
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0),
        }
    }
}
