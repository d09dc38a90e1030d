//! Hosts with the GPUs of `c/gpu_driver.c`, and jobs that use them.

use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::{Cluster, Daemon, Ran, gate, skip, until_some};
use crate::probes::{compile, wrapped_worker};

pub const GIB: u64 = 1 << 30;

/// Gives the worker a `/dev` and parts of a `/sys` of its own. Each GPU's file is a real device, from
/// which zeros can be read unless it is hidden.
const OWN_DEVICES: &str = "set -e
mkdir -p dev sys/class sys/bus; mount -t tmpfs tmpfs dev; mkdir dev/dri
cp -a /dev/null /dev/zero /dev/urandom /dev/fd /dev/std* dev
for name in $(seq -f nvidia%g 0 9) dri/renderD128 dri/renderD129; do mknod -m 666 dev/$name c 1 5; done
mount --move dev /dev; mount --bind sys/class /sys/class; mount --bind sys/bus /sys/bus
exec \"$@\"";

pub struct Driver<'a>(pub &'a Cluster);

impl<'a> Driver<'a> {
    /// Installs the driver with this many idle devices of 40 GiB.
    pub fn install(cluster: &'a Cluster, count: u32) -> Self {
        let driver = Self(cluster);
        driver.build(&[]);
        for link in ["libnvidia-ml.so.1", "libcuda.so.1"] {
            std::os::unix::fs::symlink("gpu_driver", cluster.path(link)).unwrap();
        }
        for device in 0..count {
            driver.add(device, "NVIDIA A100-SXM4-40GB", 40);
        }
        driver.set("count", count);
        driver
    }

    pub fn build(&self, flags: &[&str]) {
        let folder = format!("-DFOLDER=\"{}\"", self.0.path("driver").display());
        compile(self.0, "gpu_driver", &[&["-shared", "-fPIC", &folder], flags].concat());
    }

    pub fn add(&self, device: u32, model: &str, gib: u64) {
        self.set(&format!("{device}/name"), model);
        self.set(&format!("{device}/mem"), gib * GIB);
        self.set(&format!("{device}/utilisation"), 0);
    }

    pub fn set(&self, file: &str, value: impl Display) {
        put(self.0, &format!("driver/{file}"), value);
    }

    /// Makes the driver report pids that name no process, as it does to a worker in a container.
    pub fn use_foreign_pids(&self) {
        self.set("pid-offset", 1 << 22);
    }

    pub fn unset(&self, file: &str) {
        std::fs::remove_file(self.0.path("driver").join(file)).unwrap();
    }

    /// Starts the worker `a`. It cannot hide the devices, whose files are not in its `/dev`.
    pub fn worker(&self, arguments: &str) -> Daemon {
        self.worker_through("", arguments)
    }

    pub fn worker_through(&self, wrapper: &str, arguments: &str) -> Daemon {
        let wrapper = format!("LD_LIBRARY_PATH={} {wrapper}", self.0.path("").display());
        quick_worker(self.0, &wrapper, arguments)
    }
}

/// Starts the worker `a`, which looks at its GPUs twenty times a second.
pub fn quick_worker(cluster: &Cluster, wrapper: &str, arguments: &str) -> Daemon {
    let settings = format!("health_check_interval = '50ms'\n{}", cluster.read("a.settings"));
    cluster.write("a.conf", settings);
    wrapped_worker(cluster, wrapper, "a", &format!("-c a.conf --cpus 8 {arguments}"))
}

/// The wrapper that gives a worker [`OWN_DEVICES`].
pub fn own_devices(cluster: &Cluster) -> &'static str {
    cluster.write("own-devices", OWN_DEVICES);
    let wrapper = "unshare --mount sh own-devices";
    if Ran::of(cluster.command("env").args(wrapper.split(' ')).arg("true")).code != Some(0) {
        skip("devices cannot be made in a new mount namespace");
    }
    wrapper
}

/// Writes a file in one step, in a folder that every user may write to.
pub fn put(cluster: &Cluster, file: &str, value: impl Display) {
    let path = cluster.path(file);
    let folder = path.parent().unwrap();
    std::fs::create_dir_all(folder).unwrap();
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).unwrap();
    cluster.write("next", value.to_string());
    std::fs::rename(cluster.path("next"), path).unwrap();
}

/// A script that puts this much on a device, and runs until [`crate::scenario::finish`].
pub fn using(device: &str, gib: u64) -> String {
    format!("echo {} > driver/{device}/use.$$; {}", gib * GIB, gate("finish-$XCE_JOB_ID"))
}

/// A script that is [`using`] the one device that it was given.
pub fn using_own(gib: u64) -> String {
    using("$CUDA_VISIBLE_DEVICES", gib)
}

/// One field of each row of `xcectl gpus`.
pub fn column(cluster: &Cluster, field: &str) -> Value {
    cluster.rows("gpus").iter().map(|row| row[field].clone()).collect()
}

#[track_caller]
pub fn wait_for_column(cluster: &Cluster, field: &str, wanted: Value) {
    let what = format!("the GPUs' {field} is {wanted}");
    until_some(&what, || (column(cluster, field) == wanted).then_some(()));
}
