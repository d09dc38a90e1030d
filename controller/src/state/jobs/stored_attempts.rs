//! How a job's attempts are stored. A requirement may list thousands of hosts, so each one is stored
//! once, with the elements whose attempts have it, and the attempts' shapes are stored without any.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xce_model::IndexSet;
use xce_model::job::Requirement;
use xce_model::shape::Shape;

use super::Attempt;

type Attempts = OrdMap<u32, Arc<Attempt>>;

pub fn serialize<S: Serializer>(attempts: &Attempts, to: S) -> Result<S::Ok, S::Error> {
    let mut required = BTreeMap::<&Requirement, IndexSet>::new();
    for (&index, attempt) in attempts {
        for requirement in &attempt.shape.requirements {
            required.entry(requirement).or_default().insert(index);
        }
    }
    (required, attempts).serialize(to)
}

/// Each shape gets its requirements back in sorted order, as [`Shape::of`] gives them.
pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Attempts, D::Error> {
    let (required, mut attempts) =
        <(BTreeMap<Requirement, IndexSet>, Attempts)>::deserialize(from)?;
    for (requirement, elements) in required {
        for index in elements.iter() {
            let Some(attempt) = attempts.get_mut(&index) else {
                return Err(serde::de::Error::custom("a requirement belongs to no attempt"));
            };
            let shape = Arc::make_mut(&mut Arc::make_mut(attempt).shape);
            shape.requirements.push(requirement.clone());
        }
    }
    Ok(attempts)
}

pub fn serialize_shape<S: Serializer>(shape: &Shape, to: S) -> Result<S::Ok, S::Error> {
    if shape.requirements.is_empty() {
        return shape.serialize(to);
    }
    Shape { requirements: Vec::new(), ..shape.clone() }.serialize(to)
}

#[cfg(test)]
mod tests {
    use xce_model::Timestamp;
    use xce_model::job::{Options, parse_option};
    use xce_protocol::codec;

    use super::*;
    use crate::state::jobs::JobProgress;

    #[test]
    fn a_list_of_hosts_is_stored_once_for_all_attempts() {
        let require = |text: &str| parse_option("require", Some(text.as_bytes())).unwrap();
        let hosts = require("host=n[0001-2000]");
        let mut progress = JobProgress::default();
        for index in 0..100 {
            let options = match index % 3 {
                0 => Options::default(),
                1 => Options::from_iter([hosts.clone()]),
                _ => Options::from_iter([require(&format!("rack=r{index}")), hosts.clone()]),
            };
            let shape = Arc::new(Shape::of("ann", &options));
            let attempt = Attempt::new(1, shape, "n0001".into(), Timestamp(1));
            progress.attempts.insert(index, Arc::new(attempt));
        }

        let stored = codec::encode(&progress);
        assert!(stored.len() < 2 * codec::encode(&hosts).len(), "{} bytes", stored.len());
        assert_eq!(codec::decode_strict(&stored), Ok(progress));
    }
}
