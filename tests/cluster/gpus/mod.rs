//! GPUs, through stand-ins for their drivers. No test needs a real one.

mod allocation;
mod confinement;
mod detection;
mod driver;
mod functions;
mod health;
mod lending;
mod measurement;
mod page;
mod placement;
