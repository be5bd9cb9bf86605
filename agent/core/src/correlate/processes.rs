//! Which process last used each socket.

use std::{collections::HashMap, mem, time::Duration};

use foldhash::fast::RandomState;

use super::ProcessName;
use crate::{facts::PodId, time::Time, wire::packet::Transport};

/// A socket's pod, transport and local port.
type Socket = (Option<PodId>, Transport, u16);
type Names = HashMap<Socket, (Time, ProcessName), RandomState>;

/// The kernel names a busy socket's process every 100 ms, and a packet may then wait for a neighbour.
const BELIEVED: Duration = Duration::from_secs(3);
/// A name outlasts at least this many other sockets. It just fits a table of 4,096.
const GENERATION: usize = 3584;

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
        let &(named, process) = self.young.get(&socket).or_else(|| self.old.get(&socket))?;
        (sent < named + BELIEVED).then_some(process)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_outlasts_a_generation_of_other_sockets_but_not_two_nor_its_time() {
        let mut processes = Processes::default();
        let now = Time::default();
        let socket = |port: usize| (None, Transport::Udp, port as u16);
        for port in 0..5 * GENERATION {
            processes.insert(socket(port), now, [port as u8; 16]);
            let earlier = port.saturating_sub(GENERATION);
            assert_eq!(processes.get(socket(earlier), now), Some([earlier as u8; 16]));
        }
        assert_eq!(processes.get(socket(3 * GENERATION - 1), now), None);
        assert_eq!(processes.get(socket(4 * GENERATION), now + BELIEVED), None);
    }
}
