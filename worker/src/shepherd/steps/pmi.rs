//! The server's side of PMI-1, by which the ranks of an MPI program find each other. It does no
//! I/O.
//!
//! A request and its reply are each a line of `key=value` words. Puts stay on their host until a
//! barrier, at which the step's client passes all of them to every host. So a get is always local.

use std::collections::HashMap;

use bstr::{BString, ByteSlice};
use xce_model::limits::PMI_BYTES;
use xce_protocol::message::Puts;

const KEY_BYTES: usize = 64;
const VALUE_BYTES: usize = 1024;
/// The limit on a request's length, which is ample for the longest name, key and value.
pub const LINE_BYTES: usize = 4096;

pub struct Pmi {
    name: String,
    size: u32,
    values: HashMap<String, BString>,
    /// The pairs that were put on this host since the last barrier.
    fresh: Puts,
    bytes: usize,
}

#[derive(Debug, PartialEq)]
pub enum Response {
    Line(BString),
    EnterBarrier,
    Abort(u8),
    /// The request goes on in the next line.
    Nothing,
}

pub const BARRIER_OUT: &[u8] = b"cmd=barrier_out\n";

impl Pmi {
    pub fn new(name: String, size: u32, mapping: Option<&String>) -> Self {
        let mapping =
            mapping.map(|mapping| ("PMI_process_mapping".into(), mapping.as_str().into()));
        Self { name, size, values: mapping.into_iter().collect(), fresh: Vec::new(), bytes: 0 }
    }

    pub fn take_fresh(&mut self) -> Puts {
        std::mem::take(&mut self.fresh)
    }

    pub fn learn(&mut self, puts: &Puts) {
        self.values.extend(puts.iter().cloned());
    }

    pub fn respond(&mut self, line: &[u8]) -> Response {
        let field = |name: &str| {
            line.fields_with(|c| c == ' ')
                .find_map(|word| word.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        let key = field("key").and_then(|key| key.to_str().ok());
        let reply = |text: String| Response::Line(format!("cmd={text}\n").into());
        match field("cmd").and_then(|command| command.to_str().ok()) {
            Some("init") => {
                let code = if field("pmi_version") == Some(b"1") { 0 } else { -1 };
                reply(format!("response_to_init pmi_version=1 pmi_subversion=1 rc={code}"))
            }
            Some("get_maxes") => reply(format!(
                "maxes kvsname_max=256 keylen_max={KEY_BYTES} vallen_max={VALUE_BYTES}"
            )),
            Some("get_appnum") => reply("appnum appnum=0".into()),
            Some("get_universe_size") => reply(format!("universe_size size={}", self.size)),
            Some("get_my_kvsname") => reply(format!("my_kvsname kvsname={}", self.name)),
            Some("put") => {
                match key.zip(field("value")).is_some_and(|(key, value)| self.put(key, value)) {
                    true => reply("put_result rc=0".into()),
                    false => reply("put_result rc=-1 msg=malformed_or_too_large".into()),
                }
            }
            Some("get") => match key.and_then(|key| self.values.get(key)) {
                Some(value) => Response::Line(
                    [&b"cmd=get_result rc=0 value="[..], value, b"\n"].concat().into(),
                ),
                None => reply("get_result rc=-1 msg=key_not_found".into()),
            },
            Some("barrier_in") => Response::EnterBarrier,
            Some("finalize") => reply("finalize_ack".into()),
            Some("abort") => {
                let code =
                    field("exitcode").and_then(|code| code.to_str().ok()?.parse::<i64>().ok());
                Response::Abort(code.map_or(1, |code| code as u8))
            }
            Some(command) => reply(format!(
                "{}_result rc=-1 msg=not_supported",
                command.trim_end_matches("_name")
            )),
            // This line ends a spawn request, which takes many lines.
            None if line == b"endcmd" => reply("spawn_result rc=-1 msg=not_supported".into()),
            None => Response::Nothing,
        }
    }

    fn put(&mut self, key: &str, value: &[u8]) -> bool {
        let bytes = self.bytes + key.len() + value.len() + size_of::<(String, BString)>();
        let fits = key.len() <= KEY_BYTES && value.len() <= VALUE_BYTES && bytes <= PMI_BYTES;
        if fits {
            self.bytes = bytes;
            self.values.insert(key.into(), value.into());
            self.fresh.push((key.into(), value.into()));
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(pmi: &mut Pmi, line: &str) -> String {
        match pmi.respond(line.as_bytes()) {
            Response::Line(line) => line.trim_ascii_end().as_bstr().to_string(),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_put_reaches_another_host_with_the_barrier() {
        let [mut here, mut there] = [(); 2].map(|()| Pmi::new("k".into(), 2, None));
        assert_eq!(ask(&mut here, "cmd=put kvsname=k key=a value=b=c"), "cmd=put_result rc=0");
        assert!(ask(&mut there, "cmd=get kvsname=k key=a").starts_with("cmd=get_result rc=-1"));
        there.learn(&here.take_fresh());
        assert_eq!(ask(&mut there, "cmd=get kvsname=k key=a"), "cmd=get_result rc=0 value=b=c");
        assert_eq!(there.take_fresh(), []);
    }

    #[test]
    fn what_cannot_be_done_is_refused_in_a_reply() {
        let mut pmi = Pmi::new("k".into(), 1, None);
        let long = format!("cmd=put key=a value={}", "x".repeat(VALUE_BYTES + 1));
        for line in [
            "cmd=put key=a",
            &long,
            "cmd=init pmi_version=2",
            "cmd=lookup_name service=s",
            "endcmd",
        ] {
            assert!(ask(&mut pmi, line).contains("rc=-1"), "{line}");
        }
        assert_eq!(ask(&mut pmi, "mcmd=spawn"), "Nothing");
        assert_eq!(ask(&mut pmi, "cmd=abort exitcode=-1"), "Abort(255)");
    }
}
