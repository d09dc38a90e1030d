//! The JSON views of hosts, queues, resources, tokens and the cluster as a whole.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::account::AmountsView;
use super::gpu::GpuView;
use super::job::CountsView;
use super::view::{Amount, Bytes, Seconds, Time, ToJson};
use crate::cluster::{
    CandidateInfo, ClusterInfo, Placement, Policy, Preempt, QueueInfo, Reservation, ResourceInfo,
};
use crate::host::{Cost, HostInfo};

use crate::identity::{Bearer, Claims};
use crate::is_own_view;
use crate::metrics::HostShare;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Host")]
pub struct HostView<'a> {
    name: &'a str,
    state: &'static str,
    reason: Option<&'a str>,
    since: Time,
    cpus: u32,
    cpus_used: u32,
    mem: Bytes,
    mem_used: Bytes,
    disk: Bytes,
    disk_used: Bytes,
    gpus: usize,
    gpus_used: Amount,
    gpu_ids: Vec<&'a str>,
    gpu_devices: Vec<GpuView>,
    gpu_confinement: Option<&'static str>,
    gpu_failure: Option<&'a str>,
    labels: &'a BTreeMap<String, String>,
    resources: &'a BTreeMap<String, u64>,
    resources_used: &'a BTreeMap<String, u64>,
    types: BTreeMap<&'a str, CostView<'a>>,
    types_only: bool,
    only_user: Option<&'a str>,
    containment: &'static str,
    jobs: u32,
    version: &'a str,
    level: u16,
    /// The names of the present and future reservations that take in the host
    reservations: &'a [String],
}

impl ToJson for HostInfo {
    type View<'a> = HostView<'a>;

    fn view(&self) -> Self::View<'_> {
        let offer = &self.offer;
        HostView {
            name: &self.name,
            state: self.state.name(),
            reason: self.reason.as_deref(),
            since: self.since.view(),
            cpus: offer.cpus,
            cpus_used: self.cpus_used,
            mem: offer.mem.view(),
            mem_used: self.mem_used.view(),
            disk: offer.disk.view(),
            disk_used: self.disk_used.view(),
            gpus: offer.gpus.len(),
            gpus_used: self.gpus_used.view(),
            gpu_ids: offer.gpus.iter().map(|gpu| gpu.id.as_str()).collect(),
            gpu_devices: self.gpu_rows().map(|row| row.view()).collect(),
            gpu_confinement: (!offer.gpus.is_empty()).then(|| offer.gpu_confinement.name()),
            gpu_failure: offer.gpu_failure.as_deref(),
            labels: &offer.labels,
            resources: &offer.resources,
            resources_used: &self.resources_used,
            types: offer.types.iter().map(|(name, cost)| (name.as_str(), cost.view())).collect(),
            types_only: offer.types_only,
            only_user: offer.only_user.as_deref(),
            containment: offer.containment.name(),
            jobs: self.jobs,
            version: &self.version,
            level: offer.level.max(1),
            reservations: &self.reservations,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Cost")]
pub struct CostView<'a> {
    cpus: u32,
    mem: Bytes,
    gpus: Amount,
    resources: &'a BTreeMap<String, u64>,
}

impl ToJson for Cost {
    type View<'a> = CostView<'a>;

    fn view(&self) -> Self::View<'_> {
        CostView {
            cpus: self.cpus,
            mem: self.mem.view(),
            gpus: self.gpus.view(),
            resources: &self.resources,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Queue")]
pub struct QueueView<'a> {
    name: &'a str,
    open: bool,
    active: bool,
    priority: i32,
    #[schemars(with = "String")]
    policy: Policy,
    #[schemars(with = "String")]
    placement: Placement,
    #[schemars(with = "Option<String>")]
    preempt: Option<Preempt>,
    largest_first: bool,
    fair_share: bool,
    users: &'a [String],
    hosts: &'a [String],
    default_time: Option<Seconds>,
    default_mem: Option<Bytes>,
    max_time: Option<Seconds>,
    max_mem: Option<Bytes>,
    max_cpus: Option<u32>,
    max_gpus: Option<Amount>,
    max_running: Option<u32>,
    max_running_per_user: Option<u32>,
    max_running_per_group: Option<u32>,
    gpu_idle_timeout: Option<Seconds>,
    max: AmountsView,
    max_per_user: AmountsView,
    min_gpus: Option<Amount>,
    preempt_grace: Option<Seconds>,
    preempt_after: Option<Seconds>,
    host_lost_after: Option<Seconds>,
    counts: CountsView,
}

impl ToJson for QueueInfo {
    type View<'a> = QueueView<'a>;

    fn view(&self) -> Self::View<'_> {
        let conf = &self.conf;
        QueueView {
            name: &conf.name,
            open: self.open,
            active: self.active,
            priority: conf.priority,
            policy: conf.policy,
            placement: conf.placement,
            preempt: conf.preempt,
            largest_first: conf.largest_first,
            fair_share: conf.fair_share,
            users: &conf.users,
            hosts: &conf.hosts,
            default_time: conf.default_time.view(),
            default_mem: conf.default_mem.view(),
            max_time: conf.max_time.view(),
            max_mem: conf.max_mem.view(),
            max_cpus: conf.max_cpus,
            max_gpus: conf.max_gpus.view(),
            max_running: conf.max_running,
            max_running_per_user: conf.max_running_per_user,
            max_running_per_group: conf.max_running_per_group,
            gpu_idle_timeout: conf.gpu_idle_timeout.view(),
            max: conf.max.view(),
            max_per_user: conf.max_per_user.view(),
            min_gpus: conf.min_gpus.view(),
            preempt_grace: conf.preempt_grace.view(),
            preempt_after: conf.preempt_after.view(),
            host_lost_after: conf.host_lost_after.view(),
            counts: self.counts.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Resource")]
pub struct ResourceView<'a> {
    name: &'a str,
    host_group: Option<&'a str>,
    count: u64,
    used: u64,
    holders: Vec<u64>,
}

impl ToJson for ResourceInfo {
    type View<'a> = ResourceView<'a>;

    fn view(&self) -> Self::View<'_> {
        ResourceView {
            name: &self.conf.name,
            host_group: self.conf.host_group.as_deref(),
            count: self.conf.count,
            used: self.used,
            holders: self.holders.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Reservation")]
pub struct ReservationView<'a> {
    name: &'a str,
    hosts: &'a [String],
    users: &'a [String],
    start: Time,
    end: Time,
}

impl ToJson for Reservation {
    type View<'a> = ReservationView<'a>;

    fn view(&self) -> Self::View<'_> {
        ReservationView {
            name: &self.name,
            hosts: &self.hosts,
            users: &self.users,
            start: self.start.view(),
            end: self.end.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Cluster")]
pub struct ClusterView<'a> {
    id: &'a str,
    version: &'a str,
    level: u16,
    leader: &'a str,
    term: u64,
    candidates: Vec<CandidateView<'a>>,
    scheduler: Option<&'a str>,
    hosts: u32,
    hosts_ok: u32,
    cpus: u64,
    cpus_used: u64,
    counts: CountsView,
    heartbeat_interval: Seconds,
    inactive_heartbeat_count: u32,
    host_lost_after: Seconds,
    kill_grace: Seconds,
}

impl ToJson for ClusterInfo {
    type View<'a> = ClusterView<'a>;

    fn view(&self) -> Self::View<'_> {
        ClusterView {
            id: &self.id,
            version: &self.version,
            level: self.level,
            leader: &self.leader,
            term: self.term,
            candidates: self.candidates.view(),
            scheduler: self.scheduler.as_deref(),
            hosts: self.hosts,
            hosts_ok: self.hosts_ok,
            cpus: self.cpus,
            cpus_used: self.cpus_used,
            counts: self.counts.view(),
            heartbeat_interval: self.timing.heartbeat_interval.view(),
            inactive_heartbeat_count: self.timing.inactive_heartbeat_count,
            host_lost_after: self.timing.host_lost_after.view(),
            kill_grace: self.timing.kill_grace.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Candidate")]
pub struct CandidateView<'a> {
    name: &'a str,
    address: &'a str,
    role: &'a str,
    lag: u64,
    version: Option<&'a str>,
    level: Option<u16>,
}

impl ToJson for CandidateInfo {
    type View<'a> = CandidateView<'a>;

    fn view(&self) -> Self::View<'_> {
        CandidateView {
            name: &self.name,
            address: &self.address,
            role: &self.role,
            lag: self.lag,
            version: self.version.as_deref(),
            level: self.level,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Slots")]
pub struct HostShareView<'a> {
    host: &'a str,
    id: u64,
    name: Cow<'a, str>,
    user: &'a str,
    cpus: u32,
    gpus: Amount,
}

impl ToJson for HostShare {
    type View<'a> = HostShareView<'a>;

    fn view(&self) -> Self::View<'_> {
        HostShareView {
            host: &self.host,
            id: self.job.0,
            name: self.name.view(),
            user: &self.user,
            cpus: self.cpus,
            gpus: self.gpus.view(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Token")]
pub struct ClaimsView<'a> {
    id: String,
    user: &'a str,
    admin: bool,
    issued_at: Time,
    expires_at: Time,
}

impl ToJson for Claims {
    type View<'a> = ClaimsView<'a>;

    fn view(&self) -> Self::View<'_> {
        ClaimsView {
            id: self.id.to_string(),
            user: &self.user,
            admin: self.admin,
            issued_at: self.issued_at.view(),
            expires_at: self.expires_at.view(),
        }
    }
}

/// A token that has just been issued, with its claims.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "IssuedToken")]
pub struct IssuedTokenView<'a> {
    token: &'a str,
    #[serde(flatten)]
    claims: ClaimsView<'a>,
}

impl<'a> IssuedTokenView<'a> {
    pub fn new(token: &'a Bearer, claims: &'a Claims) -> Self {
        Self { token: &token.0, claims: claims.view() }
    }
}

is_own_view!(IssuedTokenView<'_>);
