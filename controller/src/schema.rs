//! The test that holds all that a controller stores or sends to `protocol/schema.txt`.

use std::path::Path;

use xce_model::event::Event;
use xce_model::job::{AttemptInfo, Environment};
use xce_protocol::message::{Answer, Opcode, Order};
use xce_schema_check::Tracer;

use crate::replica::Envelope;
use crate::state::{Job, LogRecord, Snapshot};
use crate::store::{LedgerEntry, MeanLoad};

#[test]
fn the_schema_only_grows() {
    let mut tracer = Tracer::default();
    for opcode in Opcode::ALL {
        opcode.visit_body(&mut tracer);
        tracer.add_last("Opcode", *opcode as u32, opcode.name());
    }
    tracer.trace::<Answer>();
    tracer.trace::<Order>();
    tracer.trace::<Envelope>();
    tracer.trace::<LogRecord>();
    tracer.trace::<(Snapshot, Job)>();
    tracer.trace::<(AttemptInfo, Environment, Event, LedgerEntry, MeanLoad)>();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    xce_schema_check::check(&root.join("protocol/schema.txt"), tracer);
}
