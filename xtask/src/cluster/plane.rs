//! Starts the cluster's control plane on the router.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use serde_json::json;

use super::{family, in_each_family, path};
use crate::lab::{self, host::Host, sandbox};

/// Each user with its group. A user's token is simply its name, which is safe because nothing
/// outside can reach the cluster.
const USERS: [(&str, &str); 4] =
    [("admin", "system:masters"), ("on-call", "staff"), ("prober", "staff"), ("stranger", "staff")];

/// Another token of the user `on-call`, which has the shape of a JWT that expires in 2100.
pub const OIDC_TOKEN: &str = "e30.eyJleHAiOjQxMDI0NDQ4MDB9.c2ln";

fn address() -> IpAddr {
    family().ip(0, 3)
}

/// Returns the API server's URL.
pub fn server() -> String {
    format!("https://{}", SocketAddr::new(address(), 6443))
}

/// Signs a certificate for `user`, and returns its path and its key's. Without an extension, OpenSSL
/// before 3.2 makes it X.509 version 1.
pub fn client_certificate(router: &Host, user: &str, has_extension: bool) -> [PathBuf; 2] {
    let pki = path("pki");
    let pki = pki.display();
    let extensions = sandbox::file("extensions", "extendedKeyUsage=clientAuth\n");
    let extensions =
        if has_extension { format!("-extfile {}", extensions.display()) } else { String::new() };
    router.run(&format!("openssl req -new -newkey rsa:2048 -nodes -subj /CN={user} -keyout {pki}/user.key -out {pki}/user.csr"));
    router.run(&format!("openssl x509 -req -in {pki}/user.csr -CA {pki}/ca.crt -CAkey {pki}/ca.key -days 2 {extensions} -out {pki}/user.crt"));
    [path("pki/user.crt"), path("pki/user.key")]
}

/// Returns the path of a kubeconfig whose token is `user`, and writes the file if need be.
pub fn kubeconfig(user: &str) -> PathBuf {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": server(), "certificate-authority": path("pki/ca.crt")}}],
        "users": [{"name": "lab", "user": {"token": user}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    let name = format!("{user}.kubeconfig");
    if path(&name).exists() { path(&name) } else { sandbox::file(&name, config.to_string()) }
}

/// Starts etcd, the API server, the controllers and the scheduler.
pub fn start(router: &Host) {
    start_api(router);
    let pki = path("pki");
    let admin = kubeconfig("admin");
    let pki = pki.display();
    let admin = admin.display();
    let common = format!("--kubeconfig {admin} --leader-elect=false --secure-port=0");
    router.daemon(
        "controllers",
        &format!("kube-controller-manager {common} --root-ca-file {pki}/ca.crt --node-monitor-grace-period 10m --flex-volume-plugin-dir {}", path("flex").display()),
    );
    router.daemon("scheduler", &format!("kube-scheduler {common}"));
}

/// Starts etcd and the API server, without the controllers and the scheduler.
pub fn start_api(router: &Host) {
    let pki = path("pki");
    let pki = pki.display();
    std::fs::create_dir(path("pki")).unwrap();
    sandbox::file(
        "tokens.csv",
        USERS.map(|(user, group)| format!("{user},{user},{user},{group}\n")).concat()
            + &format!("{OIDC_TOKEN},on-call,on-call,staff\n"),
    );
    let address = address();
    let service = family().pick("172.20.0.1", "fd00:20::1");
    router.ip(&format!("addr add {address} dev lo"));
    let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    router.run(&format!("{request} -subj /CN=lab -keyout {pki}/ca.key -out {pki}/ca.crt"));
    router.run(&format!(
        "{request} -subj /CN=apiserver -keyout {pki}/server.key -out {pki}/server.crt -CA {pki}/ca.crt -CAkey {pki}/ca.key \
         -addext basicConstraints=CA:false -addext subjectAltName=IP:{address},IP:{service}"
    ));
    router.daemon("etcd", &format!("etcd --data-dir {}", path("etcd").display()));
    start_api_server(router);
}

/// Starts or restarts the API server, and waits until it is ready.
pub fn start_api_server(router: &Host) {
    let pki = path("pki");
    let tokens = path("tokens.csv");
    let pki = pki.display();
    let tokens = tokens.display();
    let address = address();
    let ranges = in_each_family(|family| family.pick("172.20.0.0/16", "fd00:20::/112").into());
    router.daemon(
        "apiserver",
        &format!(
            "kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {address} --bind-address {address} \
             --service-cluster-ip-range {ranges} --tls-cert-file {pki}/server.crt --tls-private-key-file {pki}/server.key \
             --token-auth-file {tokens} --client-ca-file {pki}/ca.crt \
             --authorization-mode RBAC --allow-privileged --kubelet-preferred-address-types InternalIP \
             --service-account-issuer https://kubernetes.default.svc --service-account-key-file {pki}/server.crt \
             --service-account-signing-key-file {pki}/server.key"
        ),
    );
    let probe = format!("curl --silent --fail --cacert {pki}/ca.crt {}/readyz", server());
    // Its start takes over a minute of emulated CPU, and other tests may be sharing the cores.
    lab::wait_within(lab::patience() * 3, "the API server", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        router.succeeds(&probe).then_some(())
    });
}
