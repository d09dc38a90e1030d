//! The threads that run the commit core against real disks and sockets.

pub mod commit;
pub mod history_writer;
pub mod io;
mod scheduler;
