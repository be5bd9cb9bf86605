//! Talks to the kernel over rtnetlink, with a small synchronous client.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};

/// The size of the receive buffer, which is more than the kernel puts in one datagram.
const DATAGRAM: usize = 64 << 10;
/// How often a dump is tried before an inconsistent answer is accepted.
const DUMP_ATTEMPTS: usize = 8;

/// An rtnetlink socket, which serves either for requests or for notifications.
pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
    /// Whether the kernel marked the last answer as inconsistent.
    interrupted: bool,
    /// How many messages could not be decoded.
    pub skipped: u64,
}

impl Netlink {
    /// Opens a socket for requests, in this thread's network namespace.
    pub fn new() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM),
            sequence: 0,
            interrupted: false,
            skipped: 0,
        })
    }

    /// Opens a socket that is told of changes to links, addresses, routes and TC.
    pub fn watcher() -> io::Result<Self> {
        let this = Self::new()?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_TC,
        ] {
            this.socket.add_membership(group)?;
        }
        // The larger buffer is only an optimisation. After an overrun, everything is read again.
        let _ = setsockopt(&this.socket, sockopt::RcvBufForce, &(1 << 20));
        this.socket.set_non_blocking(true)?;
        Ok(this)
    }

    /// Takes the changes that are waiting. Returns `None` if the kernel had to drop some.
    pub fn changes(&mut self) -> io::Result<Option<Vec<Message>>> {
        let mut changes = Vec::new();
        let mut complete = true;
        // The loop is bounded, so that a storm of route changes cannot keep the ring from being read.
        for _ in 0..4096 {
            match self.receive() {
                Ok(messages) => {
                    changes.extend(messages.into_iter().filter_map(
                        |message| match message.payload {
                            NetlinkPayload::InnerMessage(change) => Some(change),
                            _ => None,
                        },
                    ))
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => complete = false,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(complete.then_some(changes))
    }

    /// Lists one of the kernel's tables.
    pub fn dump(&mut self, message: Message) -> io::Result<Vec<Message>> {
        // If a table changes while it is listed, the list can miss entries that did not change.
        for _ in 1..DUMP_ATTEMPTS {
            let answers = self.exchange(message.clone(), NLM_F_DUMP)?;
            if !self.interrupted {
                return Ok(answers);
            }
        }
        self.exchange(message, NLM_F_DUMP)
    }

    pub fn request(&mut self, message: Message) -> io::Result<Vec<Message>> {
        self.exchange(message, NLM_F_ACK)
    }

    pub fn create(&mut self, message: Message) -> io::Result<()> {
        self.exchange(message, NLM_F_ACK | NLM_F_CREATE).map(drop)
    }

    /// Sends a request, and gathers its answers until the kernel says that it has finished.
    fn exchange(&mut self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        self.sequence = self.sequence.wrapping_add(1);
        self.interrupted = false;
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        request.header.sequence_number = self.sequence;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut answers = Vec::new();
        loop {
            for answer in self.receive()? {
                self.interrupted |= answer.header.flags & NLM_F_DUMP_INTR != 0;
                match answer.payload {
                    _ if answer.header.sequence_number != self.sequence => {}
                    NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(answers),
                    _ => {}
                }
            }
        }
    }

    /// Reads one datagram, and returns those of its messages that can be decoded.
    fn receive(&mut self) -> io::Result<Vec<NetlinkMessage<Message>>> {
        self.buffer.clear();
        while let Err(error) = self.socket.recv(&mut self.buffer, 0) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        let mut messages = Vec::new();
        let mut rest = &self.buffer[..];
        while let Some(&len) = rest.first_chunk()
            && let len @ 16.. = u32::from_ne_bytes(len) as usize
            && let Some(bytes) = rest.get(..len)
        {
            match NetlinkMessage::deserialize(bytes) {
                Ok(message) => messages.push(message),
                Err(error) => {
                    self.skipped += 1;
                    // Only the first is logged, because the same message comes with every audit.
                    if self.skipped == 1 {
                        tracing::warn!("skipped a netlink message that cannot be read: {error}");
                    }
                }
            }
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(messages)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
