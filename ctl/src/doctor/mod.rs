//! `xcectl doctor`: what is wrong between this user and the cluster, and what to do about it.

mod access_file;
mod controllers;
mod findings;
mod hosts;
mod platforms;

use serde_json::json;
use xce_cli::{CommandResult, GlobalOptions, print, status};
use xce_model::json::Value;

use self::findings::{Finding, Findings, Level};

/// Runs the checks in order, and stops at the first whose failure makes the rest impossible.
fn check(global: &GlobalOptions, findings: &mut Findings) -> Option<()> {
    let (access, tls) = access_file::check(global.access.as_deref(), findings)?;
    controllers::check(&access, &tls, findings)?;
    hosts::check(global, findings);
    platforms::conclude(findings);
    check_ca(global, findings);
    Some(())
}

fn check_ca(global: &GlobalOptions, findings: &mut Findings) {
    let cluster = global.client().and_then(|client| client.cluster().wait());
    if let Some(since) = cluster.ok().and_then(|cluster| cluster.replacing_ca_since) {
        let text = format!("the CA was replaced on {since:.0}, and the old one is still trusted");
        findings.add(Level::Warning, "ca", text, "run `xcectl access retire-ca`");
    }
}

pub fn run(global: &GlobalOptions) -> CommandResult {
    let mut findings = Findings::default();
    check(global, &mut findings);
    let name = |level| ["ok", "warning", "error"][level as usize];
    if global.json {
        let row = |Finding { check, level, text, remedy }: &Finding| json!({ "check": check, "level": name(*level), "text": text, "remedy": remedy });
        print::array(&findings.0.iter().map(row).collect::<Vec<Value>>())?;
    } else {
        for Finding { check, level, text, remedy } in &findings.0 {
            print::line(format_args!("{:<8} {check:<12} {text}", name(*level)))?;
            if let Some(remedy) = remedy {
                print::line(format_args!("{:22}Remedy: {remedy}", ""))?;
            }
        }
    }
    Ok(status::of(findings.0.iter().all(|finding| finding.level != Level::Error)))
}
