//! Makes heavy traffic, with dnsperf or with a sender and a responder that cost far less.

use std::{
    io::{IoSlice, IoSliceMut},
    net::{IpAddr, UdpSocket},
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use nix::sys::socket::{
    MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg, sendmmsg, setsockopt, sockopt,
};

use super::{Lab, agent::number_after, clients, host::Host, sandbox, servers};

/// The most datagrams that one system call sends or receives.
const BATCH: usize = 64;

/// The result of a run of heavy traffic.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub answered: u64,
    /// The number of answers a second.
    pub rate: f64,
}

impl Lab {
    /// Runs dnsperf in the lab's pod, on 10,000 names that the Service's CoreDNS answers.
    pub fn dnsperf(&self, flags: &str) -> Load {
        let names: String =
            (0..10_000).map(|n| format!("private-{n}.load.svc.cluster.local A\n")).collect();
        let names = sandbox::file("names", names);
        let report =
            self.pod.run(&format!("dnsperf -s {} -d {} {flags}", self.service, names.display()));
        let figure = |label| number_after(&report, label).unwrap_or_else(|| panic!("{report}"));
        Load { answered: figure("Queries completed:"), rate: figure("Queries per second:") as f64 }
    }
}

impl Host {
    /// Answers every UDP query with what `reply` makes of it.
    pub fn serve_fast(&self, ip: IpAddr, reply: fn(&[u8]) -> Vec<u8>) {
        let socket = self.listen(ip);
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).unwrap();
        thread::spawn(move || {
            let mut inbox = ReceiveBatch::new();
            let mut outbox = MultiHeaders::preallocate(BATCH, None);
            loop {
                let (clients, lengths): (Vec<_>, Vec<_>) =
                    inbox.receive(BATCH, &socket).into_iter().unzip();
                let queries = inbox.buffers.iter().zip(lengths);
                let replies: Vec<_> = queries.map(|(query, len)| reply(&query[..len])).collect();
                let replies: Vec<_> = replies.iter().map(|reply| [IoSlice::new(reply)]).collect();
                let flags = MsgFlags::empty();
                let _ = sendmmsg(socket.as_raw_fd(), &mut outbox, &replies, clients, [], flags);
            }
        });
    }

    /// Makes a socket for [`send`] that is connected to `server`.
    pub fn load_socket(&self, server: IpAddr) -> UdpSocket {
        let socket = self.socket(server);
        socket.connect((server, 53)).unwrap();
        socket
    }
}

/// Sends `rate` queries a second for `span`, from each socket in turn. It slows down if the answers
/// do not keep up.
pub fn send(sockets: &[UdpSocket], rate: u32, span: Duration) -> Load {
    let burst = (rate as usize / 2000).clamp(1, BATCH);
    let mut queries = vec![clients::query(0, servers::DB); burst];
    let mut inbox = ReceiveBatch::new();
    let mut outbox = MultiHeaders::preallocate(BATCH, None);
    let started = Instant::now();
    let mut sent = 0_u64;
    let mut answered = 0_u64;
    let mut waiting = std::collections::VecDeque::new();
    let mut collect = |socket: &UdpSocket| {
        let mut missing = burst;
        while missing > 0
            && let got @ 1.. = inbox.receive(missing, socket).len()
        {
            missing -= got;
        }
        (burst - missing) as u64
    };
    for socket in sockets.iter().cycle().take_while(|_| started.elapsed() < span) {
        let due = Duration::from_secs_f64(sent as f64 / f64::from(rate));
        thread::sleep(due.saturating_sub(started.elapsed()));
        for query in &mut queries {
            sent += 1;
            query[..2].copy_from_slice(&(sent as u16).to_be_bytes());
        }
        let slices: Vec<_> = queries.iter().map(|query| [IoSlice::new(query)]).collect();
        let to = vec![None::<SockaddrStorage>; burst];
        sendmmsg(socket.as_raw_fd(), &mut outbox, &slices, to, [], MsgFlags::empty()).unwrap();
        waiting.push_back(socket);
        // A few bursts in flight keep both ends busy, and overflow no socket.
        if waiting.len() > 3 {
            answered += waiting.pop_front().map_or(0, &mut collect);
        }
    }
    answered += waiting.into_iter().map(collect).sum::<u64>();
    Load { answered, rate: answered as f64 / started.elapsed().as_secs_f64() }
}

/// The buffers for receiving many datagrams with one system call.
struct ReceiveBatch {
    headers: MultiHeaders<SockaddrStorage>,
    buffers: Vec<[u8; 256]>,
}

impl ReceiveBatch {
    fn new() -> Self {
        Self { headers: MultiHeaders::preallocate(BATCH, None), buffers: vec![[0; _]; BATCH] }
    }

    /// Receives up to `most` datagrams into `buffers`, and returns the sender and the length of
    /// each.
    fn receive(
        &mut self,
        most: usize,
        socket: &UdpSocket,
    ) -> Vec<(Option<SockaddrStorage>, usize)> {
        let mut slices: Vec<_> =
            self.buffers[..most].iter_mut().map(|buffer| [IoSliceMut::new(buffer)]).collect();
        let flags = MsgFlags::MSG_WAITFORONE;
        let received = recvmmsg(socket.as_raw_fd(), &mut self.headers, &mut slices, flags, None);
        received.into_iter().flatten().map(|datagram| (datagram.address, datagram.bytes)).collect()
    }
}
