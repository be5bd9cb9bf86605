//! Sends one question to one server, and waits for the reply.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, UdpSocket},
    time::{Instant, timeout, timeout_at},
};
use whydns_core::{
    facts::{
        PodId,
        probes::{ProbePurpose, ProbeSocket},
    },
    probe::{ReplyKind, query_message},
    time::Time,
    wire::{
        dns::{Message, Question, ReplyStatus},
        packet::{Captured, Endpoint, Transport},
    },
};
use whydns_diagnose::model::Manner;

use super::limits::Limits;
use crate::daemon::capture::{Control, now};

/// The largest UDP reply that is read whole. The query allows only 512 bytes, but servers overstep.
const MAX_DATAGRAM: usize = 4096;

/// One query, as its socket saw it.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub pod: Option<PodId>,
    pub from: Endpoint,
    pub server: Endpoint,
    pub transport: Transport,
    pub id: u16,
    pub question: Question,
    pub sent: Time,
    pub ended: Time,
    reply: Option<Vec<u8>>,
    pub error: Option<String>,
    pub error_kind: Option<io::ErrorKind>,
    pub has_connected: bool,
    pub manner: Manner,
}

impl Exchange {
    pub fn reply(&self) -> Option<Message<'_>> {
        Message::new(Captured::whole(self.reply.as_ref()?))
    }

    pub fn size(&self) -> usize {
        self.reply.as_ref().map_or(0, Vec::len)
    }

    pub fn status(&self) -> Option<ReplyStatus> {
        self.reply().map(Message::status)
    }

    pub fn reply_kind(&self) -> ReplyKind {
        ReplyKind::by(self.status())
    }

    pub fn was_truncated(&self) -> bool {
        self.status().is_some_and(|status| status.truncated)
    }

    fn message(&self) -> Vec<u8> {
        query_message(self.id, &self.question, self.manner == Manner::Unchecked)
    }

    /// Takes `bytes` for the reply, if that is what they are.
    fn offer(&mut self, bytes: &[u8]) {
        let is_the_reply = Message::new(Captured::whole(bytes)).is_some_and(|message| {
            let is_about_it = message.question().is_none_or(|asked| asked.is(&self.question));
            message.id == self.id && !message.is_query() && is_about_it
        });
        if is_the_reply && self.reply.is_none() {
            self.reply = Some(bytes.to_vec());
            self.ended = now();
        }
    }

    /// Notes that the wait is over, with the socket's error if there was one.
    fn give_up(&mut self, error: Option<&io::Error>) {
        if self.reply.is_none() {
            self.ended = now();
            self.error = error.map(ToString::to_string);
            self.error_kind = error.map(io::Error::kind);
        }
    }
}

/// Sends queries for one purpose. It must be used on a thread that is in the pod's network namespace.
pub struct Dispatcher {
    /// The capture that is to be told of each socket and its purpose, if there is one.
    pub capture: Option<(Control, ProbePurpose)>,
    pub limits: Arc<Limits>,
    pub pod: Option<PodId>,
    /// How long to wait for a reply.
    pub timeout: Duration,
}

/// While this exists, capture takes the queries of one socket for a probe's.
struct Registration<'a> {
    control: &'a Control,
    socket: ProbeSocket,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let socket = self.socket;
        let closed = now();
        self.control.tell(move |capture| capture.engine.facts.probes.close(socket, closed));
    }
}

impl Dispatcher {
    /// Asks one question.
    pub async fn ask(
        &self,
        server: Endpoint,
        transport: Transport,
        question: Question,
    ) -> Exchange {
        self.ask_in(Manner::Usual, server, transport, question).await
    }

    pub async fn ask_in(
        &self,
        manner: Manner,
        server: Endpoint,
        transport: Transport,
        question: Question,
    ) -> Exchange {
        let mut exchange = Exchange { manner, ..self.begin(server, transport, question) };
        match transport {
            Transport::Udp => {
                self.over_udp(std::slice::from_mut(&mut exchange), &[self.timeout]).await;
            }
            Transport::Tcp => {
                let error = self.over_tcp(&mut exchange).await.err();
                exchange.give_up(error.as_ref());
            }
        }
        exchange
    }

    /// Asks several questions from one UDP socket, as a library does. Those that have no reply after
    /// half of `patience` are sent once more.
    pub async fn ask_together(
        &self,
        server: Endpoint,
        questions: impl IntoIterator<Item = Question>,
        patience: Duration,
    ) -> Vec<Exchange> {
        let begin = |question| self.begin(server, Transport::Udp, question);
        let mut exchanges: Vec<_> = questions.into_iter().map(begin).collect();
        self.over_udp(&mut exchanges, &[patience / 2; 2]).await;
        exchanges
    }

    fn begin(&self, server: Endpoint, transport: Transport, question: Question) -> Exchange {
        Exchange {
            pod: self.pod,
            from: Endpoint { ip: any_address(server).ip(), port: 0 },
            server,
            transport,
            id: RandomState::new().hash_one(()) as u16,
            question,
            sent: now(),
            ended: now(),
            reply: None,
            error: None,
            error_kind: None,
            has_connected: false,
            manner: Manner::Usual,
        }
    }

    /// Tells capture of a socket that has been bound to `port`, before anything is sent from it.
    async fn register(
        &self,
        exchange: &Exchange,
        port: u16,
    ) -> io::Result<Option<Registration<'_>>> {
        let Some((control, purpose)) = &self.capture else { return Ok(None) };
        let Exchange { pod, transport, .. } = *exchange;
        let socket = ProbeSocket { pod, transport, port };
        let purpose = *purpose;
        let opening =
            control.ask(move |capture| capture.engine.facts.probes.open(socket, purpose, now()));
        opening.await.map_err(io::Error::other)?;
        Ok(Some(Registration { control, socket }))
    }

    /// Sends the unanswered questions once for each of the `waits`.
    async fn over_udp(&self, exchanges: &mut [Exchange], waits: &[Duration]) {
        let error = self.converse(exchanges, waits).await.err();
        exchanges.iter_mut().for_each(|exchange| exchange.give_up(error.as_ref()));
    }

    async fn converse(&self, exchanges: &mut [Exchange], waits: &[Duration]) -> io::Result<()> {
        let server = exchanges[0].server;
        for _ in 0..exchanges.len() {
            self.limits.pace().await;
        }
        let socket = UdpSocket::bind(any_address(server)).await?;
        let port = socket.local_addr()?.port();
        let _registration = self.register(&exchanges[0], port).await?;
        for exchange in exchanges.iter_mut() {
            exchange.from.port = port;
            exchange.sent = now();
        }
        socket.connect((server.ip, server.port)).await?;
        let source = socket.local_addr()?.ip();
        exchanges.iter_mut().for_each(|exchange| exchange.from.ip = source);

        let mut buffer = [0; MAX_DATAGRAM];
        for &wait in waits {
            for exchange in exchanges.iter().filter(|it| it.reply.is_none()) {
                socket.send(&exchange.message()).await?;
            }
            let deadline = Instant::now() + wait;
            while exchanges.iter().any(|it| it.reply.is_none())
                && Instant::now() < deadline
                && let Ok(received) = timeout_at(deadline, socket.recv(&mut buffer)).await
            {
                let bytes = &buffer[..received?];
                exchanges.iter_mut().for_each(|exchange| exchange.offer(bytes));
            }
        }
        Ok(())
    }

    async fn over_tcp(&self, exchange: &mut Exchange) -> io::Result<()> {
        let server = exchange.server;
        self.limits.pace().await;
        let socket = if server.ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(any_address(server))?;
        exchange.from.port = socket.local_addr()?.port();
        let _registration = self.register(exchange, exchange.from.port).await?;
        exchange.sent = now();
        // Connecting a UDP socket sends nothing, and tells the source address of a handshake that fails.
        let scout = UdpSocket::bind(any_address(server)).await?;
        scout.connect((server.ip, server.port)).await?;
        exchange.from.ip = scout.local_addr()?.ip();
        let exchange = async {
            let mut stream = socket.connect(SocketAddr::new(server.ip, server.port)).await?;
            exchange.has_connected = true;
            if exchange.manner == Manner::Connect {
                return Ok(());
            }

            let query = exchange.message();
            stream.write_all(&[&(query.len() as u16).to_be_bytes()[..], &query].concat()).await?;
            let mut reply = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut reply).await?;
            exchange.offer(&reply);
            Ok(())
        };
        timeout(self.timeout, exchange).await.unwrap_or(Ok(()))
    }
}

/// The address that binds a socket of the server's family to a port of the kernel's choosing.
fn any_address(server: Endpoint) -> SocketAddr {
    match server.ip {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}
