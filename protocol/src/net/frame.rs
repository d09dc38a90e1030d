//! Frames: a fixed header, the same in every protocol version, and a body in the [codec](crate::codec).
//!
//! The header holds, little-endian: the body's length (u32), the protocol version (u16), the
//! opcode (u16), and the request's id (u32).

use xce_model::fault::{Fault, FaultKind};

use crate::codec;
use crate::codec::DecodeError;
use crate::codec::level::LEVEL;
use crate::message::{Answer, Order, Request, VERSION};
use xce_model::limits::FRAME_BYTES;
use xce_model::units::Size;
use xce_model::{Invalid, invalid};

pub const HEADER_BYTES: usize = 12;

const ANSWER: u16 = 0x8000;
const ORDER: u16 = 0x8001;

/// A frame that has arrived, with its body not yet decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub version: u16,
    pub kind: FrameKind,
    /// The request's id, which its sender chooses, and is never 0. An answer with the id 0 concerns
    /// the whole connection, which closes if the answer is a fault.
    pub id: u32,
    pub body: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// A request, with the number of its opcode, which may be unknown.
    Request(u16),
    Answer,
    Order,
}

impl Frame {
    /// The first frame in `bytes` and its length there, if it is complete.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Invalid> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let [l0, l1, l2, l3, v0, v1, o0, o1, id @ ..] = *header;
        let length = u32::from_le_bytes([l0, l1, l2, l3]) as usize;
        check_length(length)?;
        let kind = match u16::from_le_bytes([o0, o1]) {
            ANSWER => FrameKind::Answer,
            ORDER => FrameKind::Order,
            opcode => FrameKind::Request(opcode),
        };
        Ok(rest.get(..length).map(|body| {
            let (version, id) = (u16::from_le_bytes([v0, v1]), u32::from_le_bytes(id));
            (Self { version, kind, id, body: body.to_vec() }, HEADER_BYTES + length)
        }))
    }

    /// The body, as an answer. A controller of another protocol version can only have refused.
    pub fn answer(&self) -> Result<Answer, DecodeError> {
        match self.version {
            VERSION => codec::decode(&self.body),
            other => Ok(Err(version_mismatch(VERSION, other))),
        }
    }

    /// The body, as an order. A worker must not obey an order of which it can read only a part.
    pub fn order(&self) -> Result<Order, DecodeError> {
        codec::decode_strict(&self.body)
    }
}

/// The refusal for a program and a controller that speak different protocol versions.
pub fn version_mismatch(program: u16, controller: u16) -> Fault {
    let remedy = match program < controller {
        true => "install the controller's release of XCE on this machine",
        false => "upgrade the controller",
    };
    FaultKind::Unsupported.because(format!(
        "this program speaks protocol version {program}, and the controller speaks version \
         {controller}; {remedy}"
    ))
}

fn check_length(length: usize) -> Result<(), Invalid> {
    match length > FRAME_BYTES {
        true => {
            let most = Size(FRAME_BYTES as u64);
            Err(invalid!("a message of {length} bytes is larger than the limit of {most}"))
        }
        false => Ok(()),
    }
}

/// A frame that is ready to be sent. Making one fails if it would be larger than the frame limit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outgoing(Vec<u8>);

impl Outgoing {
    pub fn request(id: u32, request: &Request) -> Result<Self, Invalid> {
        Self::new(request.opcode() as u16, id, |bytes| request.encode_body(bytes))
    }

    pub fn answer(id: u32, answer: &Answer) -> Self {
        Self::answer_for(LEVEL, id, answer)
    }

    /// An answer that is past the limit, or of a kind that the reader's level lacks, becomes a
    /// fault that says so.
    pub fn answer_for(level: u16, id: u32, answer: &Answer) -> Self {
        let mut encoded = Ok(());
        let frame =
            Self::new(ANSWER, id, |bytes| encoded = codec::encode_for(level, answer, bytes));
        let fault = match (frame, encoded) {
            (Ok(frame), Ok(())) => return frame,
            (Err(too_large), _) => too_large.into(),
            (_, Err(newer)) => FaultKind::Unsupported
                .because(format!("this program is too old to read {newer}; upgrade it")),
        };
        Self::answer(id, &Err(fault))
    }

    /// Only the settings are cut down to the worker's level. Any other order means what it says
    /// as a whole, and a worker that cannot read it gives it back.
    pub fn order_for(level: u16, order: &Order) -> Result<Self, Invalid> {
        let level = if matches!(order, Order::Timing(_)) { level } else { LEVEL };
        let mut encoded = Ok(());
        let frame = Self::new(ORDER, 0, |bytes| encoded = codec::encode_for(level, order, bytes))?;
        encoded.map_err(|newer| invalid!("the worker is too old to read {newer}"))?;
        Ok(frame)
    }

    fn new(opcode: u16, id: u32, write_body: impl FnOnce(&mut Vec<u8>)) -> Result<Self, Invalid> {
        let mut bytes = Vec::with_capacity(128);
        bytes.extend([0; 4]);
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(opcode.to_le_bytes());
        bytes.extend(id.to_le_bytes());
        write_body(&mut bytes);
        let length = bytes.len() - HEADER_BYTES;
        check_length(length)?;
        bytes[..4].copy_from_slice(&(length as u32).to_le_bytes());
        Ok(Self(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::message::Opcode;

    #[test]
    fn a_frame_appears_only_when_it_is_whole() {
        let sent = Outgoing::request(7, &Request::Withdraw(300)).unwrap();
        let bytes = sent.as_bytes();
        assert_eq!(bytes, [3, 0, 0, 0, 2, 0, 17, 0, 7, 0, 0, 0, 251, 44, 1]);
        assert!((0..bytes.len()).all(|cut| Frame::parse(&bytes[..cut]) == Ok(None)));
        let (frame, used) = Frame::parse(bytes).unwrap().unwrap();
        assert_eq!((frame.kind, frame.id, used), (FrameKind::Request(17), 7, bytes.len()));
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        assert!(Frame::parse(&[255; HEADER_BYTES]).unwrap_err().0.contains("limit of 16M"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn whatever_decodes_can_be_sent_again(
            opcode in prop::sample::select(Opcode::ALL),
            body in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..24),
        ) {
            if let Ok(request) = Request::decode(opcode, &body) {
                let sent = Outgoing::request(1, &request).unwrap();
                prop_assert_eq!(Request::decode(opcode, &sent.as_bytes()[HEADER_BYTES..]), Ok(request));
            }
        }
    }
}
