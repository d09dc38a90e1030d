//! Requests about hosts, queues, resources and the cluster as a whole.

use std::io::Write;

use xce_model::account::AccountInfo;
use xce_model::cluster::{ClusterConf, ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use xce_model::gpu::GpuInfo;
use xce_model::host::{HostInfo, HostState};
use xce_protocol::message::{
    Access, Conf, ControllerControl, HostControl, Query, QueueControl, QueueVerb, Reply, Request,
    UpdateRequest,
};

use crate::pending_answer::expecting;
use crate::{Client, Error, Pending, Result};

impl Client {
    /// All hosts, by name. The call blocks, as the hosts may take several pages.
    pub fn hosts(&self) -> Result<Vec<HostInfo>> {
        let mut hosts = Vec::<HostInfo>::new();
        loop {
            let query = Query::Hosts { after: hosts.last().map(|host| host.name.clone()) };
            let page = self.query(query, expecting!(Reply::Hosts { rows, more } => (rows, more)));
            let (rows, more) = page.wait()?;
            hosts.extend(rows);
            if !more {
                return Ok(hosts);
            }
        }
    }

    /// Lists the GPUs of the hosts that have not left. The call blocks.
    pub fn gpus(&self) -> Result<Vec<GpuInfo>> {
        let hosts = self.hosts()?;
        Ok(hosts
            .iter()
            .filter(|host| host.state != HostState::Gone)
            .flat_map(HostInfo::gpu_rows)
            .collect())
    }

    pub fn accounts(&self) -> Pending<Vec<AccountInfo>> {
        self.query(Query::Accounts, expecting!(Reply::Accounts(rows) => rows))
    }

    pub fn queues(&self) -> Pending<Vec<QueueInfo>> {
        self.query(Query::Queues, expecting!(Reply::Queues(rows) => rows))
    }

    pub fn resources(&self) -> Pending<Vec<ResourceInfo>> {
        self.query(Query::Resources, expecting!(Reply::Resources(rows) => rows))
    }

    pub fn reservations(&self) -> Pending<Vec<Reservation>> {
        self.query(Query::Reservations, expecting!(Reply::Reservations(rows) => rows))
    }

    pub fn cluster(&self) -> Pending<ClusterInfo> {
        self.query(Query::Cluster, expecting!(Reply::Cluster(info) => *info))
    }

    pub fn conf(&self) -> Pending<ClusterConf> {
        self.request(Request::ClusterConf(Conf::Read), expecting!(Reply::Conf(conf) => *conf))
    }

    /// Makes the controller apply its file again. A bad file changes nothing.
    pub fn reload(&self) -> Pending<ClusterConf> {
        self.request(Request::ClusterConf(Conf::Reload), expecting!(Reply::Conf(conf) => *conf))
    }

    pub fn control_hosts(&self, control: HostControl) -> Pending<()> {
        self.command(Request::HostControl(control))
    }

    pub fn control_queue(&self, queue: String, verb: QueueVerb) -> Pending<()> {
        self.command(Request::QueueControl(QueueControl { queue, verb }))
    }

    /// Changes a shared resource's count, until its count in the controller's file changes.
    pub fn set_resource(
        &self,
        name: String,
        host_group: Option<String>,
        count: u64,
    ) -> Pending<()> {
        self.command(Request::Update(UpdateRequest::Resource { name, host_group, count }))
    }

    /// Issues a credential, and gives the text of its access file.
    pub fn issue_access(&self, request: Access) -> Pending<String> {
        self.request(Request::Access(request), expecting!(Reply::AccessFile(text) => text))
    }

    /// Revokes credentials, and closes the connections that they have open. Unless `keep_issued`,
    /// all that they have issued ends too.
    pub fn revoke(
        &self,
        revocation: xce_model::user_policy::Revocation,
        keep_issued: bool,
    ) -> Pending<()> {
        let access = if keep_issued { Access::RevokeKeepingIssued } else { Access::Revoke };
        self.command(Request::Access(access(revocation)))
    }

    /// Makes a new CA. This client's credential ends with that, as every administrator's does.
    pub fn replace_ca(&self) -> Pending<()> {
        self.command(Request::Access(Access::ReplaceCa))
    }

    /// Ends all trust in the CA that was replaced.
    pub fn retire_ca(&self, force: bool) -> Pending<()> {
        self.command(Request::Access(Access::RetireCa { force }))
    }

    pub fn control_controllers(&self, control: ControllerControl) -> Pending<()> {
        self.command(Request::ControllerControl(control))
    }

    /// Writes a backup, which holds the cluster's keys and its jobs' environments. The call blocks.
    pub fn backup(&self, file: &mut impl Write) -> Result<u64> {
        let mut offset = 0;
        loop {
            let extract = expecting!(Reply::Backup { bytes, size } => (bytes, size));
            let (bytes, size) = self.request(Request::Backup(offset), extract).wait()?;
            file.write_all(&bytes).map_err(|cause| Error::system("write the backup", cause))?;
            offset += bytes.len() as u64;
            if offset >= size {
                return Ok(size);
            }
        }
    }

    /// Stops every controller. Answered once the leader has agreed to stop and has then hung up.
    /// Running jobs go on.
    pub fn shutdown(&self) -> Pending<()> {
        self.command(Request::Shutdown(()))
    }
}
