//! Remembers which process last used each socket, so that a query's record can name its process.

use std::{collections::HashMap, mem, time::Duration};

use foldhash::fast::RandomState;

use super::ProcessName;
use crate::{facts::PodId, time::Time, wire::packet::Transport};

/// A socket's pod, transport and local port.
type Socket = (Option<PodId>, Transport, u16);
/// For each socket, when its process was last reported and what that process is called.
type Names = HashMap<Socket, (Time, ProcessName), RandomState>;

/// How long a reported name stays valid. The kernel programs report a busy socket's process only
/// every 100 ms, and a packet may then wait for a neighbour's link address before it is seen.
const NAME_LIFETIME: Duration = Duration::from_secs(3);
/// The number of sockets in one generation, and so the least number that a name outlasts. It is the
/// most that fit a hash table with 4,096 buckets.
const GENERATION: usize = 3584;

/// The process names of recent sockets, in two generations. When the young generation is full it
/// replaces the old one, which bounds the memory without tracking each entry's age.
#[derive(Default)]
pub struct Processes {
    young: Names,
    old: Names,
}

impl Processes {
    pub fn insert(&mut self, socket: Socket, time: Time, process: ProcessName) {
        if self.young.len() == GENERATION {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(socket, (time, process));
    }

    /// The process that sent from `socket` at `sent`.
    pub fn get(&self, socket: Socket, sent: Time) -> Option<ProcessName> {
        let &(named_at, process) = self.young.get(&socket).or_else(|| self.old.get(&socket))?;
        (sent < named_at + NAME_LIFETIME).then_some(process)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_survives_one_generation_but_not_two_and_expires_with_its_lifetime() {
        let mut processes = Processes::default();
        let now = Time::default();
        let socket = |port: usize| (None, Transport::Udp, port as u16);
        for port in 0..5 * GENERATION {
            processes.insert(socket(port), now, [port as u8; 16]);
            let earlier = port.saturating_sub(GENERATION);
            assert_eq!(processes.get(socket(earlier), now), Some([earlier as u8; 16]));
        }
        assert_eq!(processes.get(socket(3 * GENERATION - 1), now), None);
        assert_eq!(processes.get(socket(4 * GENERATION), now + NAME_LIFETIME), None);
    }
}
