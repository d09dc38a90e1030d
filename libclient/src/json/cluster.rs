//! Hosts, queues, resources, the cluster and its events.

use xce_protocol::cluster::{CandidateInfo, ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use xce_protocol::host::{Cost, HostInfo};
use xce_protocol::message::{Event, EventKind};

use super::job::signal_number;
use super::{ToJson, Value, merged, object};
use crate::own_exit_code;

impl ToJson for HostInfo {
    fn to_json(&self) -> Value {
        object! {
            "name": self.name,
            "state": self.state.name(),
            "reason": self.reason,
            "since": self.since,
            "cpus": self.offer.cpus,
            "cpus_used": self.cpus_used,
            "mem": self.offer.mem,
            "mem_used": self.mem_used,
            "disk": self.offer.disk,
            "disk_used": self.disk_used,
            "gpus": self.offer.gpus.len() as u64,
            "gpus_used": self.gpus_used,
            "gpu_ids": self.offer.gpus,
            "labels": self.offer.labels,
            "resources": self.offer.resources,
            "resources_used": self.resources_used,
            "types": self.offer.types,
            "types_only": self.offer.types_only,
            "only_user": self.offer.only_user,
            "containment": self.offer.containment.name(),
            "jobs": self.jobs,
            "version": self.version,
        }
    }
}

impl ToJson for Cost {
    fn to_json(&self) -> Value {
        object! { "cpus": self.cpus, "mem": self.mem, "gpus": self.gpus, "resources": self.resources }
    }
}

impl ToJson for QueueInfo {
    fn to_json(&self) -> Value {
        let conf = &self.conf;
        object! {
            "name": conf.name,
            "open": self.open,
            "active": self.active,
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
            "counts": self.counts,
        }
    }
}

impl ToJson for ResourceInfo {
    fn to_json(&self) -> Value {
        object! {
            "name": self.conf.name,
            "host_group": self.conf.host_group,
            "count": self.conf.count,
            "used": self.used,
            "holders": self.holders,
        }
    }
}

impl ToJson for Reservation {
    fn to_json(&self) -> Value {
        object! {
            "name": self.name,
            "hosts": self.hosts,
            "users": self.users,
            "start": self.start,
            "end": self.end,
        }
    }
}

impl ToJson for ClusterInfo {
    fn to_json(&self) -> Value {
        object! {
            "id": self.id,
            "version": self.version,
            "leader": self.leader,
            "term": self.term,
            "candidates": self.candidates,
            "scheduler": self.scheduler,
            "hosts": self.hosts,
            "hosts_ok": self.hosts_ok,
            "cpus": self.cpus,
            "cpus_used": self.cpus_used,
            "counts": self.counts,
            "heartbeat_interval": self.timing.heartbeat_interval,
            "inactive_heartbeat_count": self.timing.inactive_heartbeat_count,
            "host_lost_after": self.timing.host_lost_after,
            "kill_grace": self.timing.kill_grace,
        }
    }
}

impl ToJson for CandidateInfo {
    fn to_json(&self) -> Value {
        object! { "name": self.name, "address": self.address, "role": self.role, "lag": self.lag, "version": self.version }
    }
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
            _ => Value::Null,
        };
        merged(merged(head, self.kind.job().to_json()), details)
    }
}
