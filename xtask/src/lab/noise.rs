//! Makes the background noise of a real cluster, and watches both nodes through it.

use std::{
    collections::{BTreeMap, VecDeque},
    net::{IpAddr, Ipv4Addr, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    Lab,
    clients::{bind, query},
    host::Host,
    pattern::{assert_fits, fits},
    servers::{DB, DEAD, EXTERNAL},
    wait_for,
    whydns::Trace,
    with_cleanup,
};

/// A public resolver, which the VPC has no route to.
pub const PUBLIC_RESOLVER: IpAddr = IpAddr::V4(Ipv4Addr::new(8, 8, 8, 8));
/// Names in three outside domains that work.
pub const WORKING: [&str; 3] = [EXTERNAL, "api.example.org", "cdn.example.net"];
/// How long a client keeps its socket open, as glibc does by default.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest time for which any noise goes on.
const LONGEST: Duration = Duration::from_secs(20 * 60);
/// The pause between the queries of a pod that asks steadily.
const STEADY: Duration = Duration::from_millis(100);

/// Tells the threads that make noise to stop.
#[derive(Default)]
pub struct Hush(AtomicBool);

impl Hush {
    pub fn now(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Counts up once after each `pause`, until it is time to stop.
    pub fn beats(&self, pause: Duration) -> impl Iterator<Item = u32> {
        let started = Instant::now();
        let goes_on = move |_: &u32| !self.0.load(Ordering::Relaxed) && started.elapsed() < LONGEST;
        (0..).inspect(move |_| thread::sleep(pause)).take_while(goes_on)
    }
}

impl Host {
    /// Sends a query for `name` from a new socket, and returns that without waiting for a reply.
    pub fn send_for(&self, server: IpAddr, name: &str) -> UdpSocket {
        self.within(|| send(server, 1, name))
    }

    /// Asks for each of `names` in turn, each time from a new socket, until it is hushed.
    pub fn keep_asking(&self, server: IpAddr, names: &[&str], pause: Duration, hush: &Hush) {
        self.within(|| {
            let mut waiting = VecDeque::new();
            for (beat, name) in hush.beats(pause).zip(names.iter().cycle()) {
                waiting.push_back((Instant::now(), send(server, beat as u16, name)));
                waiting.retain(|(sent, _)| sent.elapsed() < CLIENT_TIMEOUT);
            }
        });
    }
}

fn send(server: IpAddr, id: u16, name: &str) -> UdpSocket {
    let socket = bind(server, 0);
    let _ = socket.connect((server, 53)).and_then(|()| socket.send(&query(id, name)));
    socket
}

/// Runs `work` while `steady` asks for names that work, and `careless` also asks for a dead domain
/// and tries a public resolver. `churn` is called every few seconds.
pub fn with_noise<T>(
    service: IpAddr,
    [steady, careless]: [&Host; 2],
    churn: impl Fn(u32) + Sync,
    work: impl FnOnce() -> T,
) -> T {
    let hush = &Hush::default();
    let good = [DB, WORKING[0], DB, WORKING[1], DB, WORKING[2]];
    thread::scope(|scope| {
        scope.spawn(|| steady.keep_asking(service, &good, STEADY / 2, hush));
        scope.spawn(|| careless.keep_asking(service, &[DB, DEAD], STEADY * 5, hush));
        scope.spawn(|| careless.keep_asking(PUBLIC_RESOLVER, &[EXTERNAL], STEADY * 10, hush));
        scope.spawn(|| hush.beats(Duration::from_secs(3)).for_each(&churn));
        with_cleanup(work, || hush.now())
    })
}

/// A lab in which there is noise, and in which the lab's own pod asks steadily.
pub struct NoisyLab<'a> {
    lab: &'a Lab,
    /// The traces of the node under test and of the other node, with the default timeout.
    pub near: Trace,
    pub far: Trace,
}

impl Lab {
    /// Runs `test` once whydns has noticed the noise. `flags` are for the node under test.
    pub fn noisy(&self, flags: &str, test: impl FnOnce(&NoisyLab<'_>)) {
        let steady = self.node.pod();
        let careless = self.node.pod();
        let arguments = format!("trace --cluster-dns {}", self.service);
        let near = Trace::start(&self.node, &format!("{arguments} {flags}"));
        let noisy = NoisyLab { lab: self, near, far: Trace::start(&self.far, &arguments) };
        let churn = |_| _ = self.node.pod().ask(self.service, 2);
        let hush = &Hush::default();
        thread::scope(|scope| {
            scope.spawn(|| self.pod.keep_asking(self.service, &[DB], STEADY, hush));
            let work = || {
                noisy.near.finding(json!({"kind": "error_answer", "severity": "notice"}));
                noisy.near.finding(json!({"nameserver": PUBLIC_RESOLVER, "severity": "notice"}));
                assert_eq!(causes(&noisy.near), [] as [Value; 0]);
                test(&noisy)
            };
            with_cleanup(
                || with_noise(self.service, [&steady, &careless], churn, work),
                || hush.now(),
            );
        });
    }
}

/// The findings that `trace` has told as faults and as nobody's symptom, each in its latest such state.
pub fn causes(trace: &Trace) -> Vec<Value> {
    let cause = json!({"type": "finding", "state": "open", "severity": "fault", "caused_by": null});
    let by_id = trace.process.seen(&cause).into_iter().map(|it| (it["id"].to_string(), it));
    by_id.collect::<BTreeMap<_, _>>().into_values().collect()
}

impl NoisyLab<'_> {
    /// Waits until whydns has judged the queries that the lab's pod sends in the next `seconds`.
    pub fn watch_for(&self, seconds: u32) {
        let of_pod = json!({"type": "query", "client": {"interface": self.lab.pod.interface}});
        for _ in 0..seconds {
            let so_far = self.near.process.seen(&of_pod).len();
            self.near.process.nth(so_far + 10, &of_pod);
        }
    }

    /// Checks that neither node has had a fault, even once all that was sent so far has settled.
    #[track_caller]
    pub fn has_no_fault(&self) {
        self.watch_for(9);
        assert_eq!([causes(&self.near), causes(&self.far)].concat(), [] as [Value; 0]);
    }

    /// Checks that the node under test names one cause, which fits `pattern` and stays open.
    #[track_caller]
    pub fn names(&self, pattern: Value) -> Value {
        let began = Instant::now();
        let cause = wait_for(&format!("a fault like {pattern}"), || {
            causes(&self.near).into_iter().find(|cause| fits(cause, &pattern))
        });
        println!("measured: {} after {:.1?}", cause["kind"], began.elapsed());
        self.watch_for(8);
        self.is_sole_cause(&cause);
        cause
    }

    /// Checks that `cause` has been the only one on the node under test, and has never resolved.
    #[track_caller]
    pub fn is_sole_cause(&self, cause: &Value) {
        let all = causes(&self.near);
        assert_eq!(all.len(), 1, "{all:#?}");
        let history = self.near.process.seen(&json!({"type": "finding", "id": cause["id"]}));
        assert_fits(history.last().unwrap(), json!({"state": "open", "caused_by": null}));
    }
}
