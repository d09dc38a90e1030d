//! `/metrics`, in Prometheus's text format, and `/healthz`. Neither needs a token or names a user.
//!
//! The controller does the counting, so each scrape converts its figures and nothing is registered.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use xce_model::cluster::{ClusterInfo, QueueInfo, ResourceInfo};
use xce_model::gpu::{GpuInfo, GpuUse};
use xce_model::host::{HostInfo, HostState};
use xce_model::job::JobState;
use xce_model::metrics::{Histogram, Metrics, QueueMetrics};
use xceclient::Client;

use crate::blocking::blocking;
use crate::server::Server;

/// The wait for the controller, which is shorter than probes and scrapes usually allow.
const TIMEOUT: Duration = Duration::from_secs(3);
const HOST_STATES: [HostState; 5] =
    [HostState::Ok, HostState::Closed, HostState::Draining, HostState::Unavail, HostState::Gone];

pub async fn health(server: &Server) -> Response {
    match tokio::time::timeout(TIMEOUT, server.client().cluster()).await {
        Ok(Ok(_)) => "ok\n".into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "no controller answers\n").into_response(),
    }
}

pub async fn scrape(server: &Server) -> Response {
    let fetched =
        tokio::time::timeout(TIMEOUT, fetch(server.client())).await.ok().and_then(Result::ok);
    let up = gauge("controller_up", "Whether the leader answered.", fetched.is_some().into());
    // The encoder refuses a family without samples.
    let families = fetched.into_iter().flatten().filter(|family| !family.get_metric().is_empty());
    match TextEncoder::new().encode_to_string(&Vec::from_iter([up].into_iter().chain(families))) {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
            .into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn fetch(client: &Client) -> xceclient::Result<Vec<MetricFamily>> {
    let (cluster, queues, metrics) = (client.cluster(), client.queues(), client.metrics());
    let (hosts, resources) = (blocking(client, |client| client.hosts()), client.resources());
    let mut metrics = metrics.await?;
    let mut families = Vec::from(of_jobs(&queues.await?, &mut metrics.queues));
    let hosts = hosts.await?;
    families.extend(of_hosts(&hosts));
    families.extend(of_gpus(&hosts, &metrics.queues));
    families.extend(of_resources(&resources.await?));
    families.extend(of_controllers(&cluster.await?, &metrics));
    Ok(families)
}

fn of_jobs(
    queues: &[QueueInfo],
    measured: &mut BTreeMap<String, QueueMetrics>,
) -> [MetricFamily; 3] {
    let (mut live, mut ended) = (Vec::new(), Vec::new());
    for QueueInfo { conf, counts, .. } in queues {
        measured.entry(conf.name.clone()).or_default();
        for state in JobState::ALL.into_iter().filter(|state| !state.has_ended()) {
            live.push(level(
                &[("queue", &conf.name), ("state", state.name())],
                counts[state] as f64,
            ));
        }
    }
    for (queue, measured) in &*measured {
        for state in JobState::ALL.into_iter().filter(|state| state.has_ended()) {
            ended.push(total(
                &[("queue", queue), ("state", state.name())],
                measured.ended[state] as f64,
            ));
        }
    }
    let waits = measured.iter().map(|(queue, it)| buckets(&[("queue", queue)], &it.waits));
    [
        gauges("jobs", "Live jobs. Each element of an array counts.", live),
        family(
            MetricType::COUNTER,
            "jobs_ended_total",
            "Ended jobs. An array's elements count when it ends.",
            ended,
        ),
        family(
            MetricType::HISTOGRAM,
            "job_wait_seconds",
            "From submission to the first start.",
            waits,
        ),
    ]
}

fn of_hosts(hosts: &[HostInfo]) -> [MetricFamily; 7] {
    let by_state = HOST_STATES.map(|state| {
        level(
            &[("state", state.name())],
            hosts.iter().filter(|it| it.state == state).count() as f64,
        )
    });
    let up = || hosts.iter().filter(|it| !matches!(it.state, HostState::Unavail | HostState::Gone));
    let sum = |amount: fn(&HostInfo) -> f64| up().map(amount).fold(0.0, |sum, it| sum + it);
    [
        gauges("hosts", "Hosts by state.", by_state),
        gauge("cpus", "CPUs of the hosts that are up.", sum(|it| it.offer.cpus.into())),
        gauge("cpus_used", "CPUs that jobs hold.", sum(|it| it.cpus_used.into())),
        gauge(
            "gpus",
            "GPUs in service on the hosts that are up.",
            sum(|it| it.offer.gpus_in_service().count() as f64),
        ),
        gauge("gpus_used", "GPUs that jobs hold.", sum(|it| it.gpus_used.as_f64())),
        gauge("memory_bytes", "Memory of the hosts that are up.", sum(|it| it.offer.mem.0 as f64)),
        gauge("memory_used_bytes", "Memory that jobs hold.", sum(|it| it.mem_used.0 as f64)),
    ]
}

fn of_gpus(hosts: &[HostInfo], queues: &BTreeMap<String, QueueMetrics>) -> [MetricFamily; 6] {
    let gpus = Vec::from_iter(
        hosts.iter().filter(|it| it.state != HostState::Gone).flat_map(HostInfo::gpu_rows),
    );
    let each = |amount: fn(&GpuInfo) -> Option<f64>| {
        gpus.iter().filter_map(move |gpu| {
            Some(level(&[("host", &gpu.host), ("gpu", &gpu.device.id)], amount(gpu)?))
        })
    };
    let by_queue = |name, help, amount: fn(&GpuUse) -> f64| {
        let measured = queues.iter().filter(|(_, it)| it.gpu_use != GpuUse::default());
        family(
            MetricType::COUNTER,
            name,
            help,
            measured.map(|(queue, it)| total(&[("queue", queue)], amount(&it.gpu_use))),
        )
    };
    [
        gauges(
            "gpu_failed",
            "Whether a GPU is out of service.",
            each(|it| Some(it.device.fault.is_some().into())),
        ),
        gauges(
            "gpu_utilisation_ratio",
            "How busy a GPU is.",
            each(|it| Some(f64::from(it.status.reading.as_ref()?.utilisation?) / 100.0)),
        ),
        gauges(
            "gpu_memory_used_bytes",
            "The memory in use on a GPU.",
            each(|it| Some(it.status.reading.as_ref()?.mem_used.0 as f64)),
        ),
        by_queue(
            "gpu_measured_seconds_total",
            "GPU time of ended attempts that was measured.",
            |it| it.measured.as_secs_f64(),
        ),
        by_queue("gpu_busy_seconds_total", "GPU time of ended attempts that was busy.", |it| {
            it.busy.as_secs_f64()
        }),
        by_queue(
            "gpu_energy_joules_total",
            "What the GPUs of ended attempts drew.",
            GpuUse::joules,
        ),
    ]
}

fn of_resources(resources: &[ResourceInfo]) -> [MetricFamily; 2] {
    let each = |amount: fn(&ResourceInfo) -> u64| {
        resources.iter().map(move |it| {
            let group = it.conf.host_group.as_deref().unwrap_or("");
            level(&[("resource", &it.conf.name), ("host_group", group)], amount(it) as f64)
        })
    };
    [
        gauges("resource_units", "The count of a shared resource.", each(|it| it.conf.count)),
        gauges(
            "resource_units_used",
            "How much of a shared resource jobs hold.",
            each(|it| it.used),
        ),
    ]
}

fn of_controllers(cluster: &ClusterInfo, metrics: &Metrics) -> [MetricFamily; 6] {
    let latency = |name, help, histogram| {
        family(MetricType::HISTOGRAM, name, help, [buckets(&[], histogram)])
    };
    let controllers = || cluster.candidates.iter();
    let lags = controllers().map(|it| level(&[("controller", &it.name)], it.lag as f64));
    let roles = controllers().map(|it| level(&[("controller", &it.name), ("role", &it.role)], 1.0));
    [
        latency(
            "commit_latency_seconds",
            "From taking up a change to its answer, once durable.",
            &metrics.commit,
        ),
        latency("scheduling_latency_seconds", "One pass of the scheduler.", &metrics.scheduling),
        latency(
            "event_loop_latency_seconds",
            "One wake-up of the event loop.",
            &metrics.event_loop,
        ),
        gauge("raft_term", "The Raft term, which rises with each election.", cluster.term as f64),
        gauges("raft_lag_entries", "Log entries that a controller is behind the leader.", lags),
        gauges("controller_info", "Each controller's role.", roles),
    ]
}

fn family(
    kind: MetricType,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = Metric>,
) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_field_type(kind);
    family.set_name(format!("xce_{name}"));
    family.set_help(help.into());
    family.set_metric(Vec::from_iter(samples));
    family
}

fn gauges(name: &str, help: &str, samples: impl IntoIterator<Item = Metric>) -> MetricFamily {
    family(MetricType::GAUGE, name, help, samples)
}

fn gauge(name: &str, help: &str, value: f64) -> MetricFamily {
    gauges(name, help, [level(&[], value)])
}

fn labelled(labels: &[(&str, &str)]) -> Metric {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}

/// A gauge's sample.
fn level(labels: &[(&str, &str)], value: f64) -> Metric {
    let (mut sample, mut gauge) = (labelled(labels), proto::Gauge::default());
    gauge.set_value(value);
    sample.set_gauge(gauge);
    sample
}

/// A counter's sample.
fn total(labels: &[(&str, &str)], value: f64) -> Metric {
    let (mut sample, mut counter) = (labelled(labels), proto::Counter::default());
    counter.set_value(value);
    sample.set_counter(counter);
    sample
}

/// A histogram's sample. The encoder adds the last bucket, which has no bound.
fn buckets(labels: &[(&str, &str)], measured: &Histogram) -> Metric {
    let (mut buckets, mut count) = (Vec::new(), 0);
    for (bound, more) in (0..).map_while(Histogram::bound).zip(measured.buckets) {
        count += more;
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound.as_micros() as f64 / 1e6);
        bucket.set_cumulative_count(count);
        buckets.push(bucket);
    }
    let (mut sample, mut histogram) = (labelled(labels), proto::Histogram::default());
    histogram.set_bucket(buckets);
    histogram.set_sample_count(measured.count());
    histogram.set_sample_sum(measured.sum.as_secs_f64());
    sample.set_histogram(histogram);
    sample
}
