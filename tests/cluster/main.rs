//! End-to-end tests, on the real programs with real processes, sockets, TLS and disks. They are one
//! executable so that they are linked once.

#[macro_use]
extern crate xce_test_runner;

mod harness;
mod scenario;

mod bad_input;
mod c_api;
mod command_line;
mod controller_hooks;
mod daemon;
mod dependencies;
mod durability;
mod empty_filters;
mod external_scheduler;
mod policies;
mod provisioners;
mod queue_choice;
mod queues;
mod replay;
mod requests;
mod resources;
mod resubmit;

mod ca;
mod chaos;
mod failover;
mod membership;
mod memory_sizing;
mod records;
mod recovery;
mod training;
mod upgrade;
mod upkeep;

mod probes;
mod relay;

mod accounts;
mod adoption;
mod checkpoints;
mod containment;
mod control;
mod gpus;
mod healthy_jobs;
mod hooks;
mod hosts;
mod isolation;
mod jobs;
mod large_clusters;
mod lease;
mod levels;
mod limits;
mod notify;
mod output;
mod passing_faults;
mod pty;
mod reconnects;
mod retries;
mod scarcity;
mod sessions;
mod site_scripts;
mod slurm;
mod slurm_accounting;
mod slurm_clients;
mod slurm_options;
mod threads;
mod whole_output;

mod credentials;
mod doctor;
mod quotas;
mod released;
mod roles;
mod strangers;
mod users;

mod api;
mod api_streams;
mod load;
mod usage;
mod web;

mod confirmations;
mod containers;
mod flow_cache;
mod flow_hosts;
mod flow_pipelines;
mod flow_random;
mod flow_safety;
mod flows;
mod functions;
mod python;
mod runtimes;

mod elastic;
mod mpi;
mod parallel;
mod tasks;
mod topology;

fn main() -> std::process::ExitCode {
    harness::stop_passing_on_ignored_signals();
    xce_test_runner::main()
}
