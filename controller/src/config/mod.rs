//! Reading `controller.conf`, and deriving the replicated settings from it.

mod accounts;
mod apiserver;
mod checks;
mod hooks;
mod notify;
mod provisioner;

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use xce_model::account::{AccountConf, Amounts};
use xce_model::cluster::{
    Candidate, ClusterConf, FairShareConf, GroupConf, HistoryConf, QueueConf, ResourceConf, Timing,
};
use xce_model::job::Runtime;
use xce_model::units::Span;
use xce_model::user_policy::UsersConf;
use xce_model::worker_settings::WorkerSettings;
use xce_model::{Invalid, invalid};
use xce_system::{SettingsFile, host_name};

pub use apiserver::ApiserverSettings;
use checks::ConfigError;
pub use checks::{check_member, has_port};
pub use hooks::HookSettings;

const DEFAULT_ELECTION_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub state_dir: Option<PathBuf>,
    pub listen: Option<String>,
    /// The host name that goes into issued access files.
    pub advertise: Option<String>,
    pub vcpus: Option<usize>,
    heartbeat_interval: Option<Span>,
    inactive_heartbeat_count: Option<u32>,
    #[serde(deserialize_with = "span_or_never")]
    host_lost_after: Option<Span>,
    kill_grace: Option<Span>,
    containers: Option<Vec<Runtime>>,
    topology: Vec<String>,
    pub local_worker: WorkerSettings,
    pub apiserver: Option<ApiserverSettings>,
    queue: Vec<QueueConf>,
    account: Vec<AccountConf>,
    max_per_user: Amounts,
    resource: Vec<ResourceConf>,
    user_group: Vec<GroupConf>,
    host_group: Vec<GroupConf>,
    fair_share: FairShareConf,
    history: HistoryConf,
    users: UsersConf,
    pub hooks: HookSettings,
    notify: notify::NotifySettings,
    provisioner: Vec<provisioner::Provisioner>,
    election_timeout: Option<Span>,
    pub candidate: Vec<Candidate>,
}

/// The path of the settings file, if there is one, kept so that the file can be read again.
pub struct Reloader(pub Option<PathBuf>);

impl Reloader {
    /// The folder in which the file's commands run.
    pub fn folder(&self) -> &Path {
        self.0.as_deref().and_then(Path::parent).unwrap_or(Path::new("."))
    }

    pub fn read(&self) -> Result<Config, Invalid> {
        let path = self
            .0
            .as_ref()
            .ok_or_else(|| invalid!("the controller was started without a file (-c)"))?;
        Config::read(path)
    }
}

fn span_or_never<'de, D: serde::Deserializer<'de>>(source: D) -> Result<Option<Span>, D::Error> {
    match toml::Value::deserialize(source)? {
        toml::Value::String(text) if text.eq_ignore_ascii_case("never") => {
            Ok(Some(Span(Timing::NEVER)))
        }
        other => other
            .try_into()
            .map(Some)
            .map_err(|error: toml::de::Error| serde::de::Error::custom(error.message())),
    }
}

impl Config {
    pub const DEFAULT_LISTEN: &str = "127.0.0.1:7460";

    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let file = SettingsFile::read(path)?;
        let mut config: Self = file.parse()?;
        config.expand_host_ranges().and_then(|()| config.check()).map_err(
            |ConfigError(keys, cause)| {
                file.error_in(&keys.iter().map(String::as_str).collect::<Vec<_>>(), &cause.0)
            },
        )?;
        config.default_to_fair_share(&file)?;
        config.state_dir = config.state_dir.map(|dir| file.resolve(&dir));
        file.resolve_all(config.local_worker.paths_mut());
        for folder in config.provisioner.iter_mut().filter_map(|it| it.log_dir.as_mut()) {
            *folder = file.resolve(folder);
        }
        if let Some(settings) = &mut config.apiserver {
            settings.resolve_paths(&file);
        }
        Ok(config)
    }

    pub fn election_timeout(&self) -> Duration {
        self.election_timeout.map_or(DEFAULT_ELECTION_TIMEOUT, |span| span.0)
    }

    /// Controllers share one file, so a candidate keeps its own port whatever `listen` says.
    pub fn listen_address(&self, own: Option<&Candidate>) -> String {
        let listed = || self.candidate.iter().find(|candidate| candidate.name == host_name());
        match (self.listen.as_deref().map(|listen| (listen, listen.rsplit_once(':'))), own) {
            (Some((_, Some((host, _)))), Some(own)) => format!("{host}:{}", own.port),
            (Some((listen, _)), _) => listen.into(),
            (None, own) => {
                own.or_else(listed).map_or(Self::DEFAULT_LISTEN.into(), Candidate::address)
            }
        }
    }

    /// The settings that are replicated state. Candidates are left out, because only `xced init`
    /// uses them.
    pub fn cluster(&self) -> ClusterConf {
        let default = Timing::default();
        let or = |given: Option<Span>, default| given.map_or(default, |span| span.0);
        let default_queue =
            self.queue.is_empty().then(|| QueueConf::named(QueueConf::DEFAULT_NAME));
        ClusterConf {
            timing: Timing {
                heartbeat_interval: or(self.heartbeat_interval, default.heartbeat_interval),
                inactive_heartbeat_count: self
                    .inactive_heartbeat_count
                    .unwrap_or(default.inactive_heartbeat_count),
                host_lost_after: or(self.host_lost_after, default.host_lost_after),
                kill_grace: or(self.kill_grace, default.kill_grace),
            },
            candidates: Vec::new(),
            queues: self.queue.iter().cloned().chain(default_queue).collect(),
            resources: self.resource.clone(),
            user_groups: self.user_group.clone(),
            host_groups: self.host_group.clone(),
            fair_share: self.fair_share.clone(),
            containers: self.containers.clone().unwrap_or_else(|| Runtime::ALL.into()),
            history: self.history,
            users: self.users,
            hooks: self.hooks.conf(),
            notify: self.notify.conf(),
            topology: self.topology.clone(),
            accounts: self.account.clone(),
            max_per_user: self.max_per_user.clone(),
            provisioners: self.provisioner.iter().map(|it| it.conf()).collect(),
        }
    }
}
