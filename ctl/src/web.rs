//! `xcectl web`.

use anyhow::Context;
use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::units::Span;

#[derive(Args)]
#[command(after_help = examples!("web", "web --expires 7d", "web --url http://localhost:8000"))]
pub struct Web {
    /// How long the link keeps you signed in
    #[arg(long, value_name = "TIME", default_value = "12h")]
    expires: Span,
    /// Where you reach the API server, as through an SSH tunnel [default: where it says it is]
    #[arg(long)]
    url: Option<String>,
}

impl Web {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let client = global.client()?;
        let mut known = client.apiservers().wait()?;
        // A server without TLS listens only on its own machine, so it is the last choice.
        known.sort_by_key(|url| url.starts_with("http://"));
        let url = self.url.or(known.into_iter().next()).context(
            "no API server is running. Either add this line at the top of controller.conf, and restart xced:\n    \
             apiserver.listen = \"127.0.0.1:7480\"\n    \
             or start one beside it:\n    \
             xcectl access issue --role apiserver -o api.access && xce-apiserver --access api.access",
        )?;
        let (token, _) = client.issue_token(None, false, self.expires.0).wait()?;
        // A browser sends no fragment, so the token reaches no log on the way.
        let link = format!("{}/#token={}", url.trim_end_matches('/'), token.0);
        match global.json {
            true => print::object(&serde_json::json!({ "url": link })),
            false => print::line(link),
        }?;
        Ok(status::SUCCESS)
    }
}
