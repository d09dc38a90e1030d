//! Hosts, queues, resources, the cluster and its events.

use super::job::{own_exit_code, signal_number};
use super::{ToJson, Value, merged, object};
use crate::cluster::{CandidateInfo, ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use crate::event::{Event, EventKind};
use crate::host::{Cost, HostInfo};
use crate::identity::{Bearer, Claims};
use crate::metrics::HostShare;
use crate::record;

record! {
    "Host" for |host: HostInfo|
    "name": host.name,
    "state": host.state.name(),
    "reason": host.reason,
    "since": host.since,
    "cpus": host.offer.cpus,
    "cpus_used": host.cpus_used,
    "mem": host.offer.mem,
    "mem_used": host.mem_used,
    "disk": host.offer.disk,
    "disk_used": host.disk_used,
    "gpus": host.offer.gpus.len() as u64,
    "gpus_used": host.gpus_used,
    "gpu_ids": host.offer.gpus,
    "labels": host.offer.labels,
    "resources": host.offer.resources,
    "resources_used": host.resources_used,
    "types": host.offer.types,
    "types_only": host.offer.types_only,
    "only_user": host.offer.only_user,
    "containment": host.offer.containment.name(),
    "jobs": host.jobs,
    "version": host.version,
}

record! {
    "Cost" for |cost: Cost|
    "cpus": cost.cpus, "mem": cost.mem, "gpus": cost.gpus, "resources": cost.resources
}

record! {
    "Queue" for |queue: QueueInfo|
    let conf = &queue.conf;
    "name": conf.name,
    "open": queue.open,
    "active": queue.active,
    "priority": conf.priority,
    // These three are spelt as in the settings file.
    "policy": serde_json::json!(conf.policy),
    "placement": serde_json::json!(conf.placement),
    "preempt": serde_json::json!(conf.preempt),
    "largest_first": conf.largest_first,
    "fair_share": conf.fair_share,
    "users": conf.users,
    "hosts": conf.hosts,
    "default_time": conf.default_time,
    "default_mem": conf.default_mem,
    "max_time": conf.max_time,
    "max_mem": conf.max_mem,
    "max_cpus": conf.max_cpus,
    "max_gpus": conf.max_gpus,
    "max_running": conf.max_running,
    "max_running_per_user": conf.max_running_per_user,
    "max_running_per_group": conf.max_running_per_group,
    "counts": queue.counts,
}

record! {
    "Resource" for |resource: ResourceInfo|
    "name": resource.conf.name,
    "host_group": resource.conf.host_group,
    "count": resource.conf.count,
    "used": resource.used,
    "holders": resource.holders,
}

record! {
    "Reservation" for |reservation: Reservation|
    "name": reservation.name,
    "hosts": reservation.hosts,
    "users": reservation.users,
    "start": reservation.start,
    "end": reservation.end,
}

record! {
    "Cluster" for |cluster: ClusterInfo|
    "id": cluster.id,
    "version": cluster.version,
    "leader": cluster.leader,
    "term": cluster.term,
    "candidates": cluster.candidates,
    "scheduler": cluster.scheduler,
    "hosts": cluster.hosts,
    "hosts_ok": cluster.hosts_ok,
    "cpus": cluster.cpus,
    "cpus_used": cluster.cpus_used,
    "counts": cluster.counts,
    "heartbeat_interval": cluster.timing.heartbeat_interval,
    "inactive_heartbeat_count": cluster.timing.inactive_heartbeat_count,
    "host_lost_after": cluster.timing.host_lost_after,
    "kill_grace": cluster.timing.kill_grace,
}

record! {
    "Candidate" for |candidate: CandidateInfo|
    "name": candidate.name, "address": candidate.address, "role": candidate.role, "lag": candidate.lag, "version": candidate.version
}

impl ToJson for Event {
    fn to_json(&self) -> Value {
        let head = object! { "sequence": self.sequence, "at": self.at, "kind": self.kind.name() };
        let details = match &self.kind {
            EventKind::Submitted { user, queue, .. } => object! { "user": user, "queue": queue },
            EventKind::Started { attempt, host, .. } => {
                object! { "attempt": attempt, "host": host }
            }
            EventKind::Ended { state, exit, reason, .. } => object! {
                "state": state,
                "exit_code": own_exit_code(*exit, Some(reason)),
                "signal": signal_number(*exit),
                "reason": reason,
            },
            EventKind::Requeued { reason, .. } => object! { "reason": reason },
            EventKind::Host { name, state, reason } => {
                object! { "host": name, "state": state.name(), "reason": reason }
            }
            EventKind::Queue { name, open, active } => {
                object! { "queue": name, "open": open, "active": active }
            }
            EventKind::Resized { generation, size, kept, .. } => {
                object! { "generation": generation, "size": size, "kept": kept }
            }
            EventKind::Leader { name } => object! { "leader": name },
            EventKind::Administered { user, action } => object! { "user": user, "action": action },
            _ => Value::Null,
        };
        merged(merged(head, self.kind.job().to_json()), details)
    }

    fn schema() -> Value {
        let head = object! { "sequence": u64::schema(), "at": crate::Timestamp::schema(), "kind": str::schema() };
        super::schema::object("Event", head.as_object().cloned().unwrap_or_default())
    }
}

record! {
    "Slots" for |slots: HostShare|
    "host": slots.host,
    "id": slots.job,
    "name": slots.name,
    "user": slots.user,
    "cpus": slots.cpus,
    "gpus": slots.gpus,
}

record! {
    "Token" for |claims: Claims|
    "id": claims.id.to_string(),
    "user": claims.user,
    "admin": claims.admin,
    "issued_at": claims.issued_at,
    "expires_at": claims.expires_at,
}

/// The answer to `Client::issue_token`.
pub fn token(token: &Bearer, claims: &Claims) -> Value {
    merged(object! { "token": token.0 }, claims.to_json())
}
