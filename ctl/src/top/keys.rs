//! Reading the keys that `top` understands.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::stdin;
use xceclient::Waker;

/// How soon `top` notices that the terminal has a new size, or that the controller is silent.
const REDRAW: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Key {
    /// Moves the cursor by this many rows.
    Move(isize),
    Open,
    Back,
    Switch,
    Quit,
}

/// Waits a moment for keys or for a new snapshot. Returns `None` once the terminal has gone.
pub fn read_keys(waker: &Waker) -> Option<Vec<Key>> {
    let input = stdin();
    let mut sources = [PollFd::new(&input, PollFlags::IN), PollFd::new(waker, PollFlags::IN)];
    if poll(&mut sources, Some(&REDRAW)).is_err() || sources[0].revents().is_empty() {
        return Some(Vec::new());
    }
    let mut bytes = [0; 256];
    let read = rustix::io::read(input, &mut bytes).ok().filter(|&read| read > 0)?;
    Some(keys_in(&bytes[..read]))
}

fn keys_in(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while !bytes.is_empty() {
        let key;
        (key, bytes) = match bytes {
            [0x1b, b'[' | b'O', b'A', rest @ ..] | [b'k', rest @ ..] => (Some(Key::Move(-1)), rest),
            [0x1b, b'[' | b'O', b'B', rest @ ..] | [b'j', rest @ ..] => (Some(Key::Move(1)), rest),
            [0x1b, b'[', b'5', b'~', rest @ ..] => (Some(Key::Move(-10)), rest),
            [0x1b, b'[', b'6', b'~', rest @ ..] => (Some(Key::Move(10)), rest),
            [0x1b, b'[' | b'O', _, rest @ ..] => (None, rest),
            [0x1b | 0x7f, rest @ ..] => (Some(Key::Back), rest),
            [b'\r' | b'\n', rest @ ..] => (Some(Key::Open), rest),
            [b'\t' | b'h', rest @ ..] => (Some(Key::Switch), rest),
            // Ctrl-C and Ctrl-D are only bytes in raw mode.
            [b'q' | 3 | 4, rest @ ..] => (Some(Key::Quit), rest),
            _ => (None, &bytes[1..]),
        };
        keys.extend(key);
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_arrive_together_are_told_apart() {
        let keys = keys_in(b"\x1b[Bx\x1b[C\x1b[5~\r\x1bq");
        assert_eq!(keys, [Key::Move(1), Key::Move(-10), Key::Open, Key::Back, Key::Quit]);
    }
}
