//go:build e2e && long

package traffic

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/test/netns"
)

const (
	mysqlPort, postgresPort = 3306, 5432
	// maxConnectErrors is MySQL's limit, by default 100.
	maxConnectErrors = 3
	// quietSpell has room for five times that many checks from each agent.
	quietSpell = 5 * maxConnectErrors * time.Second
)

func TestMySQLAdmitsClientsAfterAQuietSpell(t *testing.T) {
	scene := parallel(t)
	mysqld := []string{mysqlPrefix + "/bin/mysqld", "--no-defaults", "--datadir=/data/db", "--tmpdir=/data", "--innodb-use-native-aio=OFF"}
	app, pod := deployDatabase(scene, server{
		name: "mysql", prefixes: []string{mysqlPrefix}, port: tcpPort(mysqlPort, mysqlPort),
		command: slices.Concat(mysqld, []string{
			"--socket=/data/socket", "--mysqlx=OFF", "--init-file=/programs/mysql.sql", fmt.Sprint("--max-connect-errors=", maxConnectErrors),
		}),
		editPod: func(pod *corev1.PodSpec) {
			initialize(pod, append(slices.Clone(mysqld), "--initialize-insecure")...)
			// MySQL counts errors only against addresses that have a name.
			for _, node := range scene.Lab.Nodes() {
				pod.HostAliases = append(pod.HostAliases,
					corev1.HostAlias{IP: node.IPv4.String(), Hostnames: []string{node.Name}},
					corev1.HostAlias{IP: node.PodCIDRs[0].Addr().String(), Hostnames: []string{node.Name + "-overlay"}},
					corev1.HostAlias{IP: node.PodCIDRs[0].Addr().Next().String(), Hostnames: []string{node.Name + "-gateway"}})
			}
		},
	})
	ask := func(statement string) (string, error) {
		out, err := scene.Lab.Client().Command(t.Context(), mysqlPrefix+"/bin/mysql", "--no-defaults", "--batch", "--skip-column-names",
			"--connect-timeout=5", "--user=app", "--host="+harness.AddressOf(app.Service).String(), "--execute="+statement).CombinedOutput()
		if err != nil {
			return "", fmt.Errorf("%w: %s", err, out)
		}
		return strings.TrimSpace(string(out)), nil
	}
	scene.Eventually("MySQL to admit a client", func() error {
		_, err := ask("SELECT 1")
		return err
	})

	keepQuiet(app, pod)
	aborted, err := ask("SELECT VARIABLE_VALUE FROM performance_schema.global_status WHERE VARIABLE_NAME = 'Aborted_connects'")
	scene.Must(err)
	if aborted != "0" {
		t.Errorf("MySQL has seen %s aborted connections, want 0", aborted)
	}

	// The control: checks that did reach MySQL would have had everyone blocked.
	for range maxConnectErrors + 1 {
		resetOnceAccepted(app, mysqlPort, nil)
	}
	if _, err := ask("SELECT 1"); err == nil || !strings.Contains(err.Error(), "is blocked because of many connection errors") {
		t.Errorf("after %d reset connections the client got %v, want to be blocked", maxConnectErrors+1, err)
	}
}

func TestPostgresLogsNothingForChecks(t *testing.T) {
	app, pod := deployPostgres(parallel(t))
	log := func() string {
		text, err := app.Kube.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, &corev1.PodLogOptions{}).DoRaw(t.Context())
		app.Must(err)
		return string(text)
	}
	before := log()
	keepQuiet(app, pod)
	after := log()
	if after != before {
		t.Errorf("in %s without a client, Postgres logged:\n%s", quietSpell, strings.TrimPrefix(after, before))
	}

	// The control: a check that did reach Postgres would have been logged.
	askForTLS := []byte{0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f}
	resetOnceAccepted(app, postgresPort, askForTLS)
	app.Eventually("Postgres to log a reset connection", func() error {
		if added := strings.TrimPrefix(log(), after); !strings.Contains(added, "Connection reset by peer") {
			return fmt.Errorf("it has logged %q", added)
		}
		return nil
	})
}

// No replacement can start before this pod has gone, so waiting for one would only lengthen the outage.
func TestStatefulSetsOnlyPodIsReleasedPromptly(t *testing.T) {
	app, pod := deployPostgres(newScene(t))
	address := harness.AddressOf(app.Service).String()
	startLoad(app.Scene, address, client{name: "psql", call: callWithPsql, periods: []time.Duration{100 * time.Millisecond, 150 * time.Millisecond}})
	release := app.TimeRelease(pod, "received smart shutdown request")
	app.Delete(pod)
	release.WantWithin(5 * time.Second)

	harness.AwaitGone(app.Scene, pod)
	awaitPostgres(app)
}

func deployPostgres(scene *harness.Scene) (*harness.App, *corev1.Pod) {
	scene.T.Helper()
	app, pod := deployDatabase(scene, server{
		name: "postgres", port: tcpPort(postgresPort, postgresPort),
		command: []string{
			postgresBin + "/postgres", "-D", "/data/db", "--listen-addresses=*", "--unix-socket-directories=", "--hba-file=/programs/pg_hba.conf",
		},
		editPod: func(pod *corev1.PodSpec) {
			initialize(pod, postgresBin+"/initdb", "--pgdata=/data/db", "--username=postgres", "--no-sync")
		},
	})
	awaitPostgres(app)
	return app, pod
}

func awaitPostgres(app *harness.App) {
	app.T.Helper()
	app.Eventually("Postgres to admit a client", func() error {
		return run(app.Lab.Client().Command(app.T.Context(), postgresBin+"/psql", psqlArgs(harness.AddressOf(app.Service).String())...))
	})
}

func psqlArgs(host string) []string {
	return []string{"--no-psqlrc", "--command=SELECT 1", "user=postgres connect_timeout=5 host=" + host}
}

func callWithPsql(ctx context.Context, from *netns.Namespace, host string, period time.Duration, report func(error)) error {
	return repeat(ctx, period, report, func(ctx context.Context) error {
		return run(from.Command(ctx, postgresBin+"/psql", psqlArgs(host)...))
	})
}

func run(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

// initialize gives a pod the volume /data, and a command that fills it.
func initialize(pod *corev1.PodSpec, command ...string) {
	data := corev1.VolumeMount{Name: "data", MountPath: "/data"}
	pod.Volumes = append(pod.Volumes, corev1.Volume{Name: data.Name, VolumeSource: corev1.VolumeSource{
		EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory},
	}})
	pod.Containers[0].VolumeMounts = append(pod.Containers[0].VolumeMounts, data)
	pod.InitContainers = []corev1.Container{{Name: "initialize", Command: command, VolumeMounts: []corev1.VolumeMount{data}}}
}

// deployDatabase runs a StatefulSet of one, and waits until its pod is in rotation.
// It has no readiness probe, so nothing but evenkeel's checks comes unasked.
func deployDatabase(scene *harness.Scene, database server) (*harness.App, *corev1.Pod) {
	scene.T.Helper()
	app := database.app(scene, 1, nil)
	expose(app)
	like := app.Spec.Deployment()
	scene.Create(&appsv1.StatefulSet{
		ObjectMeta: like.ObjectMeta,
		Spec:       appsv1.StatefulSetSpec{ServiceName: like.Name, Selector: like.Spec.Selector, Template: like.Spec.Template},
	})
	var ready []*corev1.Pod
	scene.Eventually("the database to be ready", func() error {
		if ready = harness.Filter(app.Pods(), harness.IsServing); len(ready) == 0 {
			return errors.New("it is not")
		}
		return nil
	})
	app.AwaitInRotation(ready[0])
	return app, ready[0]
}

// keepQuiet lets the spell pass, in which the pod must stay in rotation.
func keepQuiet(app *harness.App, pod *corev1.Pod) {
	app.T.Helper()
	app.Consistently("the pod to stay in rotation", quietSpell, func() error {
		return app.CheckMember(pod, func(m v1alpha1.Member) bool { return m.InRotation })
	})
}

// resetOnceAccepted connects through the Service, sends the opening, and resets the connection when the server speaks.
func resetOnceAccepted(app *harness.App, port uint16, opening []byte) {
	app.T.Helper()
	ctx, cancel := context.WithTimeout(app.T.Context(), answerLimit)
	defer cancel()
	conn, err := app.Lab.Client().DialContext(ctx, "tcp", harness.HostPort(app.Service, port))
	app.Must(err)
	defer conn.Close()
	app.Must(errors.Join(conn.SetDeadline(time.Now().Add(answerLimit)), conn.(*net.TCPConn).SetLinger(0)))
	_, err = conn.Write(opening)
	app.Must(err)
	_, err = conn.Read(make([]byte, 1))
	app.Must(err)
}
