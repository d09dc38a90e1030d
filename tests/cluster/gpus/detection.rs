//! What a worker finds out about its GPUs.

use serde_json::json;

use super::driver::{Driver, GIB, column, own_devices, put, quick_worker, wait_for_column};
use crate::harness::{Cluster, WITH_API, assert_has, until};
use crate::probes::{assert_waits, of_attempts, wrapped_worker};
use crate::scenario::{finish, script};

#[test]
fn gpus_come_from_the_flag_then_the_variable_then_nvml() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 3);
    cluster.write("often.conf", "health_check_interval = '100ms'");
    let _workers = [
        ("nvml", "", "", json!(["0", "1", "2"])),
        ("variable", "CUDA_VISIBLE_DEVICES=2,GPU-ab", "", json!(["2", "GPU-ab"])),
        ("hidden", "CUDA_VISIBLE_DEVICES=", "", json!([])),
        ("flag", "CUDA_VISIBLE_DEVICES=2", "--gpus 5", json!(["5"])),
    ]
    .map(|(name, variable, flag, ids)| {
        let wrapper = format!("LD_LIBRARY_PATH=. {variable}");
        let worker = wrapped_worker(&cluster, &wrapper, name, &format!("-c often.conf {flag}"));
        assert_eq!(cluster.host(name)["gpu_ids"], ids, "{name}");
        worker
    });
    let id = cluster.submit("--gpus 4", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER > seen");
    assert_waits(&cluster, id);
    driver.add(3, "Tesla T4", 16);
    driver.set("count", 4);
    cluster.done(id);
    assert_eq!(cluster.read("seen"), "0,1,2,3 PCI_BUS_ID\n");
}

#[test]
fn nvml_tells_each_devices_identity_size_node_and_links() {
    let cluster = Cluster::without_workers(WITH_API);
    let driver = Driver::install(&cluster, 3);
    driver.add(1, "Tesla T4", 16);
    driver.set("0/link.0", 2);
    driver.set("2/link.5", 0);
    put(&cluster, "sys/bus/pci/devices/0000:e0:00.0/numa_node", "1\n");
    put(&cluster, "sys/bus/pci/devices/0000:e1:00.0/numa_node", "-1\n");
    let _worker = driver.worker_through(own_devices(&cluster), "");
    assert_eq!(column(&cluster, "uuid"), json!(["GPU-00000000", "GPU-00000001", "GPU-00000002"]));
    assert_eq!(column(&cluster, "model")[1], "Tesla T4");
    assert_eq!(column(&cluster, "mem"), json!([40 * GIB, 16 * GIB, 40 * GIB]));
    assert_eq!(column(&cluster, "numa_node"), json!([1, null, null]));
    assert_eq!(column(&cluster, "linked"), json!([["2"], [], ["0"]]));
    assert_has(&cluster.ok("gpus"), "Tesla T4");
    assert_eq!(cluster.api().get("/v1/gpus")[1]["model"], "Tesla T4");
}

#[test]
fn a_mig_device_is_offered_as_its_instances() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 2);
    driver.set("1/instances", 2);
    driver.add(20, "NVIDIA A100-SXM4-40GB MIG 3g.20gb", 20);
    driver.add(21, "NVIDIA A100-SXM4-40GB MIG 1g.5gb", 5);
    let _worker = driver.worker("");
    assert_eq!(column(&cluster, "id"), json!(["0", "MIG-00000020", "MIG-00000021"]));
    assert_eq!(
        cluster.ok("run --gpu-model 1g.5gb -- printenv CUDA_VISIBLE_DEVICES"),
        "MIG-00000021\n"
    );
}

#[test]
fn a_driver_that_fails_is_reported_and_its_gpus_return_with_it() {
    let cluster = Cluster::without_workers("");
    let driver = Driver::install(&cluster, 1);
    driver.unset("count");
    let _worker = driver.worker("");
    assert_has(cluster.host("a")["gpu_failure"].as_str().unwrap(), "NVML fails");
    driver.set("count", 1);
    until("the GPU is offered", || cluster.host("a")["gpus"] == 1);
    cluster.ok("run --gpus 1 -- true");
    assert!(cluster.host("a")["gpu_failure"].is_null());
}

#[test]
fn gpus_can_be_declared() {
    let cluster = Cluster::without_workers("");
    let table =
        "[[gpu]]\nid = '0'\nmodel = 'Gaudi 2'\nmem = '96G'\nnuma_node = 1\nlinked = ['1']\n";
    cluster.write("a.settings", format!("{table}[[gpu]]\nid = '1'\n"));
    let _worker = quick_worker(&cluster, "", "");
    assert_eq!(column(&cluster, "model"), json!(["Gaudi 2", null]));
    assert_eq!(column(&cluster, "mem"), json!([96 * GIB, null]));
    assert_eq!(column(&cluster, "linked"), json!([["1"], ["0"]]));
    assert_eq!(cluster.host("a")["gpu_confinement"], "variable");
}

#[test]
fn amds_gpus_are_found_confined_measured_and_watched_through_sysfs() {
    let cluster = Cluster::without_workers("");
    let write = |file: &str, text: &str| put(&cluster, &format!("sys/class/{file}"), text);
    write("kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 64\nsimd_count 0\n");
    for (node, peer, minor) in [(2, 10, 129), (10, 2, 128)] {
        let own = format!("simd_count 416\ndrm_render_minor {minor}\nunique_id {node}\n");
        let folder = format!("kfd/kfd/topology/nodes/{node}");
        write(&format!("{folder}/properties"), &own);
        write(&format!("{folder}/gpu_id"), &format!("5{node}\n"));
        write(&format!("{folder}/io_links/1/properties"), &format!("type 11\nnode_to {peer}\n"));
        for (file, text) in [
            ("product_name", "AMD Instinct MI210\n"),
            ("mem_info_vram_total", "68702699520\n"),
            ("numa_node", "3\n"),
            ("gpu_busy_percent", "70\n"),
            ("hwmon/hwmon4/power1_average", "300000000\n"),
        ] {
            write(&format!("drm/renderD{minor}/device/{file}"), text);
        }
    }
    write("kfd/kfd/proc/1/vram_52", "0\n");
    let _worker = quick_worker(&cluster, own_devices(&cluster), "");
    assert_eq!(column(&cluster, "uuid"), json!(["GPU-0000000000000002", "GPU-000000000000000a"]));
    assert_eq!(column(&cluster, "mem")[0], 68702699520_u64);
    assert_eq!(column(&cluster, "linked"), json!([["1"], ["0"]]));
    wait_for_column(&cluster, "utilisation", json!([0.7, 0.7]));

    let look = "for file in /dev/dri/renderD12[89]; do od -An -N1 $file 2>&1; done > open; \
        folder=sys/class/kfd/kfd/proc/$$; mkdir $folder; echo 4096 > $folder/vram_52; \
        until [ -e finish-$XCE_JOB_ID ]; do sleep 0.02; done";
    let id = script(&cluster, "--gpu-model mi210", look);
    // ROCm skips a node only if opening it fails in this way, or with EPERM.
    let opened = cluster.wait_for_lines("open", 2);
    assert_has(&opened[0], "renderD128: No such file");
    assert_eq!(opened[1].trim(), "000000");
    for percent in [71, 72, 70] {
        write("drm/renderD129/device/gpu_busy_percent", &percent.to_string());
        wait_for_column(&cluster, "utilisation", json!([f64::from(percent) / 100.0, 0.7]));
    }
    finish(&cluster, id);
    let job = cluster.job(id);
    assert_eq!(of_attempts(&job, "/gpu_peak_mem"), json!([4096]));
    assert!(job["attempts"][0]["gpu_energy"].as_f64().unwrap() > 0.0);

    assert_eq!(
        cluster.ok("run --gpus 2 -- head -qc1 /dev/dri/renderD128 /dev/dri/renderD129"),
        "\0\0"
    );

    write("drm/renderD128/device/ras/umc_err_count", "ue: 1\nce: 0\n");
    wait_for_column(&cluster, "state", json!(["free", "failed"]));
}
