fn main() -> std::process::ExitCode {
    whydns::main()
}
