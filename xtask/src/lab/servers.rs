//! Starts the lab's resolvers: real CoreDNS, and small stand-ins that misbehave as they are told.

use std::{
    io::{BufRead, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use super::{clients, host::Host, sandbox, wait_until};

/// A name in the cluster, with the address [`DB_ADDRESS`] and no IPv6 address.
pub const DB: &str = "db.shop.svc.cluster.local";
pub const DB_ADDRESS: &str = "172.20.5.5";
/// A name whose TXT records need three fragments, or TCP.
pub const BIG: &str = "big.shop.svc.cluster.local";
/// A name that only the VPC resolver knows.
pub const EXTERNAL: &str = "www.example.com";
/// A name that the VPC resolver never answers for. Cluster DNS gives up on it after six seconds.
pub const DEAD: &str = "api.dead.example";
/// A name that the VPC resolver answers for after 0.8 s.
pub const TARDY: &str = "api.tardy.example";

/// Writes the zone file `name`, and returns the Corefile line that serves it.
fn zone(name: &str, origin: &str, records: &str) -> String {
    let text = format!(
        "$ORIGIN {origin}\n$TTL 30\n@ SOA ns.invalid. admin.invalid. 1 60 60 60 30\n{records}"
    );
    format!("file {} {origin}", sandbox::file(name, text).display())
}

/// Starts CoreDNS with `plugins` and the further server blocks `more`, and waits until it answers on
/// `address`.
fn start(host: &Host, address: SocketAddr, plugins: &str, more: &str) {
    let corefile = format!(".:{} {{\n{plugins}\n}}\n{more}", address.port());
    let corefile = sandbox::file(&format!("{}.corefile", host.name), corefile);
    host.start(&format!("coredns -quiet -conf {}", corefile.display()));
    await_answers(host, address);
}

/// Starts dnsmasq with `options`, and waits until it answers on `address`. It stands in for CoreDNS in
/// the arm64 VM, for which neither Debian nor conda-forge has a build.
fn start_stand_in(host: &Host, address: SocketAddr, is_bound: bool, options: &str) {
    let bind = format!("--bind-interfaces --listen-address={}", address.ip());
    host.start(&format!(
        "dnsmasq --keep-in-foreground --conf-file= --pid-file= --user= --group= --log-facility=/dev/null \
         --no-resolv --no-hosts --cache-size=0 --port={} {} {options}",
        address.port(),
        if is_bound { &bind } else { "" }
    ));
    await_answers(host, address);
}

fn await_answers(host: &Host, address: SocketAddr) {
    // This waits for the socket before it sends a query. A query that came too soon would be a real
    // fault to a whydns that is running already.
    wait_until("the resolver to listen", || {
        let sockets = ["udp", "udp6"].map(|table| {
            std::fs::read_to_string(format!("/proc/{}/net/{table}", host.pid)).unwrap()
        });
        sockets.concat().contains(&format!(":{:04X} 0000", address.port()))
    });
    wait_until("the resolver to answer", || {
        let socket = host.socket(address.ip());
        socket.connect(address).and_then(|()| socket.send(&clients::query(1, DB))).is_ok()
            && socket.recv(&mut [0; 512]).is_ok()
    });
}

/// Starts cluster DNS on every address of `host`, and waits until it answers on `ip`.
pub fn coredns(host: &Host, ip: IpAddr, port: u16, upstream: IpAddr) {
    cluster_dns(host, SocketAddr::new(ip, port), upstream, "", "");
}

/// The same on port 53, with further server `blocks` in its Corefile.
pub fn coredns_with(host: &Host, ip: IpAddr, upstream: IpAddr, blocks: &str) {
    cluster_dns(host, SocketAddr::new(ip, 53), upstream, "", blocks);
}

/// Returns a server block for the zone `origin`, which has these `records`.
pub fn block(origin: &str, records: &str) -> String {
    static WRITTEN: AtomicU32 = AtomicU32::new(0);
    let file = format!("{}.zone", WRITTEN.fetch_add(1, Ordering::Relaxed));
    format!("{origin} {{\n{}\n}}\n", zone(&file, &format!("{origin}."), records))
}

/// Starts a resolver on one address of a node, as a node-local cache or systemd's stub is.
pub fn coredns_bound(host: &Host, ip: IpAddr, upstream: IpAddr) {
    cluster_dns(host, SocketAddr::new(ip, 53), upstream, &format!("bind {ip}"), "");
}

/// Starts a CoreDNS that serves `cluster.local` and forwards the rest to `upstream`. `more` is
/// added to its plugins, and `blocks` to its Corefile.
fn cluster_dns(host: &Host, address: SocketAddr, upstream: IpAddr, more: &str, blocks: &str) {
    if cfg!(target_arch = "aarch64") {
        assert!(blocks.is_empty(), "only CoreDNS can serve these blocks");
        let options = format!(
            "--local=/cluster.local/ --host-record={DB},{DB_ADDRESS} \
             --address=/load.svc.cluster.local/{DB_ADDRESS} --server={upstream}"
        );
        return start_stand_in(host, address, !more.is_empty(), &options);
    }
    let big: String = (0..14)
        .map(|n| format!("big.shop.svc TXT \"{}\"\n", format!("{n:02}").repeat(120)))
        .collect();
    let records = format!(
        "db.shop.svc A {DB_ADDRESS}\n*.load.svc A {DB_ADDRESS}\n{big}\
         odd.shop.svc TYPE65280 \\# 2 abcd\n\
         signed.shop.svc DNSKEY 256 3 13 AAECAwQFBgcICQ==\n\
         signed.shop.svc RRSIG DNSKEY 13 5 30 20400101000000 20200101000000 1 cluster.local. AAECAwQFBgcICQ==\n"
    );
    let zone = zone(&format!("{}.zone", host.name), "cluster.local.", &records);
    start(host, address, &format!("{more}\n{zone}\nforward . {upstream}"), blocks);
}

/// Starts the VPC's resolver, which knows nothing of the cluster.
pub fn vpc_resolver(router: &Host, ip: IpAddr) {
    if cfg!(target_arch = "aarch64") {
        let options = format!("--local=/#/ --host-record={EXTERNAL},192.0.2.80");
        return start_stand_in(router, SocketAddr::new(ip, 53), true, &options);
    }
    let zone = zone("vpc.zone", ".", &format!("{EXTERNAL}. A 192.0.2.80\nnode-a. A 10.0.101.10\n"));
    let erratic = |name, manner| format!("{name} {{\nbind {ip}\nerratic {{\n{manner}\n}}\n}}\n");
    let more = erratic(DEAD, "drop 1") + &erratic(TARDY, "delay 1 800ms");
    start(router, SocketAddr::new(ip, 53), &format!("bind {ip}\n{zone}"), &more);
}

/// Returns an empty NOERROR reply to `query`, which must have no EDNS record.
pub fn reply_to(query: &[u8]) -> Vec<u8> {
    let mut reply = query.to_vec();
    reply[2] |= 0x80;
    reply
}

/// Returns a reply to `query` that has one address. The query must have no EDNS record.
pub fn answer_to(query: &[u8]) -> Vec<u8> {
    let mut reply = reply_to(query);
    reply[7] = 1;
    reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 30, 0, 4, 192, 0, 2, 1]);
    reply
}

impl Host {
    /// Binds UDP port 53, without reading from it.
    pub fn listen(&self, ip: IpAddr) -> UdpSocket {
        self.within(|| UdpSocket::bind((ip, 53))).expect("cannot bind port 53")
    }

    /// Serves DNS over UDP. For each query, `answer` gives a delay and a reply, or `None` for
    /// silence.
    pub fn serve(
        &self,
        ip: IpAddr,
        mut answer: impl FnMut(&[u8]) -> Option<(Duration, Vec<u8>)> + Send + 'static,
    ) {
        let socket = self.listen(ip);
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((len, client)) = socket.recv_from(&mut query) {
                if let Some((delay, reply)) = answer(&query[..len]) {
                    let socket = socket.try_clone().unwrap();
                    thread::spawn(move || {
                        thread::sleep(delay);
                        socket.send_to(&reply, client)
                    });
                }
            }
        });
    }

    /// Serves TCP: `answer` gives each query's reply.
    pub fn serve_tcp(&self, ip: IpAddr, answer: fn(&[u8]) -> Vec<u8>) {
        let listener = self.within(|| TcpListener::bind((ip, 53))).expect("cannot bind port 53");
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                while let Some(query) = read_message(&mut stream)
                    && stream.write_all(&framed(&answer(&query))).is_ok()
                {}
            }
        });
    }
}

/// Puts `message` behind its length, as DNS over TCP carries it.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

/// Reads one DNS message from a TCP stream.
pub fn read_message(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut len = [0; 2];
    stream.read_exact(&mut len).ok()?;
    let mut message = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut message).ok().map(|()| message)
}

/// Reads the lines of an HTTP request, up to its body.
pub fn request_head(reader: impl BufRead) -> Vec<String> {
    reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}
