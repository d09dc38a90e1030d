//! `/metrics`, in Prometheus's text format, and `/healthz`. Neither needs a token or names a user.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use xce_model::cluster::{ClusterInfo, QueueInfo};
use xce_model::host::{HostInfo, HostState};
use xce_model::job::JobState;
use xce_model::metrics::{Histogram, Metrics, QueueMetrics};
use xceclient::Client;

use crate::server::{Server, blocking};

/// Less than the time that probes and scrapes usually allow.
const PATIENCE: Duration = Duration::from_secs(3);
const HOST_STATES: [HostState; 5] =
    [HostState::Ok, HostState::Closed, HostState::Draining, HostState::Unavail, HostState::Gone];

pub async fn health(server: &Server) -> Response {
    match tokio::time::timeout(PATIENCE, server.client().cluster()).await {
        Ok(Ok(_)) => "ok\n".into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "no controller answers\n").into_response(),
    }
}

pub async fn scrape(server: &Server) -> Response {
    let fetched =
        tokio::time::timeout(PATIENCE, fetch(server.client())).await.ok().and_then(Result::ok);
    let mut page = Page::default();
    page.gauge("controller_up", "Whether the leader answered.", u8::from(fetched.is_some()));
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        page.text + &fetched.unwrap_or_default(),
    )
        .into_response()
}

async fn fetch(client: &Client) -> xceclient::Result<String> {
    let (cluster, queues, metrics) = (client.cluster(), client.queues(), client.metrics());
    let (hosts, resources) = (blocking(client, |client| client.hosts()), client.resources());
    let (mut page, mut metrics) = (Page::default(), metrics.await?);
    page.jobs(&queues.await?, &mut metrics.queues);
    page.hosts(&hosts.await?);
    let resources = resources.await?;
    for (name, help, is_used) in [
        ("resource_units", "The count of a shared resource.", false),
        ("resource_units_used", "How much of it jobs hold.", true),
    ] {
        page.family(name, "gauge", help);
        for it in &resources {
            let labels = [
                ("resource", &*it.conf.name),
                ("host_group", it.conf.host_group.as_deref().unwrap_or("")),
            ];
            page.sample("", &labels, if is_used { it.used } else { it.conf.count });
        }
    }
    page.controllers(&cluster.await?, &metrics);
    Ok(page.text)
}

#[derive(Default)]
struct Page {
    text: String,
    /// The name of the family that samples go to.
    family: &'static str,
}

impl Page {
    fn jobs(&mut self, queues: &[QueueInfo], measured: &mut BTreeMap<String, QueueMetrics>) {
        let (ended, live): (Vec<_>, Vec<_>) =
            JobState::ALL.into_iter().partition(|it| it.has_ended());
        self.family("jobs", "gauge", "Live jobs. Each element of an array counts.");
        for QueueInfo { conf, counts, .. } in queues {
            measured.entry(conf.name.clone()).or_default();
            for &state in &live {
                self.sample("", &[("queue", &conf.name), ("state", state.name())], counts[state]);
            }
        }
        self.family(
            "jobs_ended_total",
            "counter",
            "Ended jobs. An array's elements count when it ends.",
        );
        for (queue, measured) in &*measured {
            for &state in &ended {
                self.sample(
                    "",
                    &[("queue", queue), ("state", state.name())],
                    measured.ended[state],
                );
            }
        }
        self.family("job_wait_seconds", "histogram", "From submission to the first start.");
        measured.iter().for_each(|(queue, it)| self.histogram(&[("queue", queue)], &it.waits));
    }

    fn hosts(&mut self, hosts: &[HostInfo]) {
        self.family("hosts", "gauge", "Hosts by state.");
        for state in HOST_STATES {
            self.sample(
                "",
                &[("state", state.name())],
                hosts.iter().filter(|it| it.state == state).count(),
            );
        }
        let up =
            || hosts.iter().filter(|it| !matches!(it.state, HostState::Unavail | HostState::Gone));
        let sum = |amount: fn(&HostInfo) -> f64| up().map(amount).fold(0.0, |sum, it| sum + it);
        self.gauge("cpus", "CPUs of the hosts that are up.", sum(|it| it.offer.cpus.into()));
        self.gauge("cpus_used", "Those that jobs hold.", sum(|it| it.cpus_used.into()));
        self.gauge("gpus", "GPUs of the hosts that are up.", sum(|it| it.offer.gpus.len() as f64));
        self.gauge("gpus_used", "Those that jobs hold.", sum(|it| it.gpus_used.as_f64()));
        self.gauge(
            "memory_bytes",
            "Memory of the hosts that are up.",
            sum(|it| it.offer.mem.0 as f64),
        );
        self.gauge("memory_used_bytes", "What jobs hold of it.", sum(|it| it.mem_used.0 as f64));
    }

    fn controllers(&mut self, cluster: &ClusterInfo, metrics: &Metrics) {
        for (name, help, histogram) in [
            (
                "commit_latency_seconds",
                "From taking up a change to its answer, once durable.",
                &metrics.commit,
            ),
            ("scheduling_latency_seconds", "One pass of the scheduler.", &metrics.scheduling),
            ("event_loop_latency_seconds", "One wake-up of the event loop.", &metrics.event_loop),
        ] {
            self.family(name, "histogram", help);
            self.histogram(&[], histogram);
        }
        self.gauge("raft_term", "It rises with each election.", cluster.term);
        self.family(
            "raft_lag_entries",
            "gauge",
            "Log entries that a controller is behind the leader.",
        );
        cluster
            .candidates
            .iter()
            .for_each(|it| self.sample("", &[("controller", &it.name)], it.lag));
        self.family("controller_info", "gauge", "Each controller's role.");
        for it in &cluster.candidates {
            self.sample("", &[("controller", &it.name), ("role", &it.role)], 1);
        }
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        let _ = writeln!(self.text, "# HELP xce_{name} {help}\n# TYPE xce_{name} {kind}");
    }

    fn gauge(&mut self, name: &'static str, help: &str, value: impl Display) {
        self.family(name, "gauge", help);
        self.sample("", &[], value);
    }

    fn histogram(&mut self, labels: &[(&str, &str)], histogram: &Histogram) {
        let mut count = 0;
        for (bucket, more) in histogram.buckets.iter().enumerate() {
            count += more;
            let bound = Histogram::bound(bucket)
                .map_or("+Inf".into(), |it| (it.as_micros() as f64 / 1e6).to_string());
            self.sample("_bucket", &[labels, &[("le", &bound)]].concat(), count);
        }
        self.sample("_sum", labels, histogram.sum.as_secs_f64());
        self.sample("_count", labels, count);
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let escaped =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = Vec::from_iter(
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))),
        );
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "xce_{}{suffix}{labels} {value}", self.family);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        let mut page = Page { family: "x", ..Page::default() };
        page.sample("", &[("queue", "a\\\"} 1\nb")], 2);
        assert_eq!(page.text, r#"xce_x{queue="a\\\"} 1\nb"} 2"#.to_owned() + "\n");
    }
}
