//! The command line and the settings file, merged and checked.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use xce_model::text::check_name;
use xce_model::units::{Size, Span};
use xce_model::worker_settings::{Scalar, WorkerSettings, split_gpu_ids};
use xce_model::{Invalid, Timestamp, invalid};
use xce_protocol::net::AccessFile;
use xce_system::SettingsFile;

const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(60);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(300);

const EPILOGUE: &str = "\
Examples:
  xce-worker --access worker.access
  xce-worker --access worker.access --name gpu1 --gpus 0,1 --label rack=7
  xce-worker -c /etc/xce/worker.conf --idle-timeout 10m

`xcectl access issue --role worker -o worker.access` makes an access file.

Signals:
  SIGUSR1          Drain: finish what runs, then leave
  SIGTERM, SIGINT  Stop the jobs, have them requeued, and leave
  SIGHUP           Exit at once; the jobs go on, and the next worker adopts them";

/// Runs an XCE cluster's jobs on this host. What is not given is detected.
#[derive(Parser)]
#[command(name = "xce-worker", version, after_help = EPILOGUE)]
pub struct Flags {
    /// A settings file; the options below win over it
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The access file [default: $XCE_ACCESS, ~/.config/xce/access, /etc/xce/access]
    #[arg(long, value_name = "FILE")]
    access: Option<PathBuf>,
    /// The host's name in the cluster [default: its host name]
    #[arg(long)]
    name: Option<String>,
    /// Where to keep state, on a local disk [default: ~/.local/state/xce/worker-NAME]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where to make each job's TMPDIR [default: $TMPDIR, /tmp]
    #[arg(long, value_name = "DIR")]
    scratch_dir: Option<PathBuf>,
    /// CPUs to offer; with more than there are, jobs are not pinned
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory to offer, such as 64G
    #[arg(long, value_name = "SIZE")]
    mem: Option<Size>,
    /// Scratch space to offer, such as 500G
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// GPUs to offer, as CUDA_VISIBLE_DEVICES names them, or a range such as 0-3; '' offers none
    #[arg(long, value_name = "ID,...")]
    gpus: Option<String>,
    /// A label that jobs can require; may be repeated
    #[arg(long, value_name = "K=V", value_parser = pair::<String>)]
    label: Vec<(String, String)>,
    /// A counted resource of this host; may be repeated
    #[arg(long, value_name = "NAME=N", value_parser = pair::<u64>)]
    resource: Vec<(String, u64)>,
    /// Leave after this long with nothing to do, such as 10m
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Span>,
    /// Stop the jobs and leave after this long, and take none whose time limit would pass that
    #[arg(long, value_name = "TIME")]
    lifetime: Option<Span>,
}

fn pair<T: std::str::FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), Invalid> {
    let (key, value) = text.split_once('=').ok_or_else(|| invalid!("it has no `=`"))?;
    Ok((key.into(), value.parse().map_err(|error| invalid!("{error}"))?))
}

pub struct Config {
    pub name: String,
    pub access: PathBuf,
    pub state_dir: PathBuf,
    pub scratch_dir: PathBuf,
    pub health_check_interval: Duration,
    pub script_timeout: Duration,
    pub leaves_at: Option<Timestamp>,
    /// For all that has no field above.
    pub settings: WorkerSettings,
}

impl Config {
    pub fn from_command_line() -> Result<Self, Invalid> {
        Self::from_settings(Flags::parse().into_settings()?)
    }

    fn from_settings(mut settings: WorkerSettings) -> Result<Self, Invalid> {
        settings.resolve_gpus()?;
        let name = settings.name.clone().unwrap_or_else(xce_system::host_name);
        check_name("host", &name)?;
        let state_dir = (settings.state_dir.clone())
            .or_else(|| Some(xce_system::default_state_dir()?.join(format!("worker-{name}"))))
            .ok_or_else(|| invalid!("this user has no home folder; pass --state-dir"))?;
        let scratch_dir = settings.scratch_dir.clone().unwrap_or_else(std::env::temp_dir);
        let config = Self {
            name,
            access: absolute(AccessFile::locate(settings.access.as_deref())?)?,
            state_dir: absolute(state_dir)?,
            scratch_dir: absolute(scratch_dir)?,
            health_check_interval: (settings.health_check_interval)
                .map_or(HEALTH_CHECK_INTERVAL, |span| span.0),
            script_timeout: settings.script_timeout.map_or(SCRIPT_TIMEOUT, |span| span.0),
            leaves_at: settings.lifetime.map(|lifetime| Timestamp::now() + lifetime.0),
            settings,
        };
        config.settings.declared_offer().check()?;
        Ok(config)
    }
}

fn absolute(path: PathBuf) -> Result<PathBuf, Invalid> {
    std::path::absolute(&path).map_err(|error| invalid!("cannot use the path {path:?}: {error}"))
}

impl Flags {
    fn into_settings(self) -> Result<WorkerSettings, Invalid> {
        let mut file = match &self.config {
            Some(path) => read_settings(&SettingsFile::read(path)?)?,
            None => WorkerSettings::default(),
        };
        file.labels.extend(self.label.into_iter().map(|(key, value)| (key, Scalar(value))));
        file.resources.extend(self.resource);
        Ok(WorkerSettings {
            name: self.name.or(file.name),
            access: self.access.or(file.access),
            state_dir: self.state_dir.or(file.state_dir),
            scratch_dir: self.scratch_dir.or(file.scratch_dir),
            cpus: self.cpus.or(file.cpus),
            mem: self.mem.or(file.mem),
            disk: self.disk.or(file.disk),
            gpus: self.gpus.map(|list| split_gpu_ids(&list).map(Scalar).collect()).or(file.gpus),
            idle_timeout: self.idle_timeout.or(file.idle_timeout),
            lifetime: self.lifetime.or(file.lifetime),
            ..file
        })
    }
}

fn read_settings(file: &SettingsFile) -> Result<WorkerSettings, Invalid> {
    let mut settings: WorkerSettings = file.parse()?;
    if settings.enabled.is_some() {
        let why = "`enabled` belongs only in the [local_worker] table of a controller's file";
        return Err(file.error_in(&["enabled"], why));
    }
    for (key, span) in [
        ("health_check_interval", settings.health_check_interval),
        ("script_timeout", settings.script_timeout),
    ] {
        if span.is_some_and(|span| span.0.is_zero()) {
            return Err(file.error_in(&[key], &format!("`{key}` cannot be zero")));
        }
    }
    file.resolve_all(settings.paths_mut());
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str, flags: &[&str]) -> Result<Config, Invalid> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let fixed = ["xce-worker", "--access=a", "-c", file.path().to_str().unwrap()];
        Config::from_settings(Flags::parse_from(fixed.iter().chain(flags)).into_settings()?)
    }

    #[test]
    fn flags_win_over_the_file() {
        let text = "name = 'a'\ncpus = 2\nmem = '1G'\ngpus = [0]\n[labels]\nrack = 1\nrow = 2";
        let config = config(text, &["--cpus=8", "--gpus=", "--label=rack=7"]).unwrap();
        let offer = config.settings.declared_offer();
        assert_eq!((offer.cpus, offer.mem, offer.gpus.len()), (8, Size(1 << 30), 0));
        assert_eq!(Vec::from_iter(offer.labels.values()), ["7", "2"]);
        assert!(config.state_dir.ends_with("xce/worker-a"));
    }

    #[test]
    fn a_range_of_gpus_is_expanded() {
        let offer = config("", &["--gpus=0-2,GPU-1-2,7"]).unwrap().settings.declared_offer();
        assert_eq!(offer.gpus, ["0", "1", "2", "GPU-1-2", "7"].map(xce_model::gpu::Gpu::named));
    }

    #[test]
    fn the_file_takes_gpus_as_the_flag_does() {
        let offer = config("gpus = '0-1, 5'", &[]).unwrap().settings.declared_offer();
        assert_eq!(offer.gpus, ["0", "1", "5"].map(xce_model::gpu::Gpu::named));
    }

    #[test]
    fn a_table_may_declare_a_range_of_gpus_from_which_some_are_offered() {
        let config = config("[[gpu]]\nid = '0-3'\nmodel = 'T4'", &["--gpus=1-2"]).unwrap();
        let gpus = config.settings.declared_offer().gpus;
        let shown = Vec::from_iter(gpus.iter().map(|gpu| format!("{} {}", gpu.id, gpu.model)));
        assert_eq!(shown, ["1 T4", "2 T4"]);
    }

    #[test]
    fn mistakes_are_named() {
        for (text, flag, cause) in [
            ("\nenabled = true", "--cpus=1", ":2: `enabled` belongs only"),
            ("script_timeout = '0s'", "--cpus=1", "cannot be zero"),
            ("", "--cpus=0", "must have 1 to"),
            ("", "--gpus=3,3", "listed twice"),
            ("", "--gpus=3-0", "not a range"),
            ("", "--gpus=0-99999999999", "not a range"),
            ("[[gpu]]\nid = '3-0'", "--cpus=1", "not a range"),
            ("[[gpu]]\nid = '5'", "--gpus=0,1", "GPU 0, which no [[gpu]] table declares"),
            ("", "--name=a/b", "cannot name a host"),
        ] {
            let error = config(text, &[flag]).err().unwrap();
            assert!(error.0.contains(cause), "{error}");
        }
    }
}
